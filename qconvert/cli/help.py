"""`--help`, with the commands and the flags grouped by task and the common ones first."""

import click

from qconvert.cli.choices import LazyChoice

# Each section's flags, in order, by their parameters' names. A flag that is in no section is not shown.
FLAG_SECTIONS = {
    "Common": "scheme output against target method adapter dtype logits stats report dry_run overwrite",
    "Choosing layers": "skip rules recipe like budget",
    "Running the engine": "run engine_python run_timeout max_output_error",
    "Accuracy and calibration": "transform scale_rule calibration margin",
    "Running the model": "text tokens sequence_length reference seed trust_remote_code",
    "Format": "layout activations kv_cache scale_dtype tensor_parallel max_shard_size",
    "Gates": "max_error max_block_error max_kl min_quantized max_size baseline tolerance waive",
    "Releasing": "card push_to_hub include exclude",
    "Sources": "revision against_revision block_size scale_axis scale_divides unscaled scale_order",
    "Machine": "device threads ray",
    "Messages": "as_json quiet debug help",
}
COMMAND_SECTIONS = {
    "Make a checkpoint": "quantize dequantize convert",
    "Check one": "verify compare inspect",
    "Prepare": "calibrate devices",
}
_FLAG_COLUMN_WIDTH = 24
_COMMAND_COLUMN_WIDTH = 10
# Long enough that click never shortens a command's summary.
_SUMMARY_CHARACTERS = 200


class Command(click.Command):
    """A command whose help lists its flags in sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        row_by_name = {}
        for parameter in self.get_params(ctx):
            row = _help_row(parameter, ctx)
            if row:
                row_by_name[parameter.name] = row

        for title, names in FLAG_SECTIONS.items():
            rows = [row_by_name[name] for name in names.split() if name in row_by_name]
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=_FLAG_COLUMN_WIDTH)


class Group(click.Group):
    """The program, whose help lists its commands in sections."""

    command_class = Command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in COMMAND_SECTIONS.items():
            rows = []
            for name in names.split():
                summary = self.commands[name].get_short_help_str(_SUMMARY_CHARACTERS)
                rows.append((name.ljust(_COMMAND_COLUMN_WIDTH), summary))
            with formatter.section(title):
                formatter.write_dl(rows)


def _help_row(parameter: click.Parameter, ctx: click.Context) -> tuple[str, str] | None:
    """Returns a flag's usage and its help text, which ends with its choices if those are too long for the usage."""
    row = parameter.get_help_record(ctx)
    if row and isinstance(parameter.type, LazyChoice) and not parameter.type.is_short:
        usage, text = row
        return usage, f"{text} One of {', '.join(parameter.type.choices)}."
    return row
