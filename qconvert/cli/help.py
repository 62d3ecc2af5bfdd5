"""`--help`, with the commands and the flags grouped by task and the common ones first."""

import click

from qconvert.cli.flags import Registered

COMMON = "Common"
FLAGS = {
    COMMON: "scheme output against target method adapter dtype logits stats report dry_run overwrite",
    "Choosing layers": "skip rules recipe like budget",
    "Running the engine": "run engine_python run_timeout max_output_error",
    "Accuracy and calibration": "scale_rule text tokens seed calibration margin trust_remote_code",
    "Format": "layout activations kv_cache scale_dtype tensor_parallel max_shard_size",
    "Gates": "max_error max_block_error max_kl min_quantized max_size baseline tolerance waive",
    "Releasing": "card push_to_hub include exclude",
    "Sources": "revision against_revision block_size scale_axis scale_divides unscaled scale_order",
    "Machine": "device threads ray",
    "Messages": "as_json quiet debug help",
}
COMMANDS = {
    "Make a checkpoint": "quantize dequantize convert",
    "Check one": "verify compare inspect",
    "Prepare": "calibrate devices",
}


def _record(flag: click.Parameter, ctx: click.Context) -> tuple[str, str] | None:
    record = flag.get_help_record(ctx)
    if record and isinstance(flag.type, Registered) and not flag.type.is_short:
        return record[0], f"{record[1]} One of {', '.join(flag.type.choices)}."
    return record


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {each.name: _record(each, ctx) for each in self.get_params(ctx)}
        for title, names in FLAGS.items():
            if rows := [row for name in names.split() if (row := records.get(name))]:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=24)


class Group(click.Group):
    command_class = Command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(10), self.commands[name].get_short_help_str(200)) for name in names.split()]
                )
