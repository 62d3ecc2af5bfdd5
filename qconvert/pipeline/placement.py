"""The end of a plan: where the output and the reports go, and which side files travel with the weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qconvert.checkpoint.contents import SUFFIX
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.io.paths import lies_in
from qconvert.options import WriteOptions, as_list, hint_settings, machine_of, reports_of
from qconvert.output.destination import output_for, refuse_occupied, refuse_overlap
from qconvert.pipeline.card_writing import plan_card
from qconvert.plan.conversion import Conversion, with_side_files
from qconvert.plan.files.scrubbing import scrubbed
from qconvert.report.writing import check_reports


def place_output(conversion: Conversion, options: WriteOptions) -> tuple[Conversion, Path]:
    """Returns the conversion with its side files and card, and the output's path. Nothing may land on an input."""
    machine_of(options)  # so that a dry run refuses a malformed --device too
    output = output_for(conversion.source, options.get("output"), conversion.name)
    reports = reports_of(options)
    refuse_overlap(output, conversion.inputs)
    conversion = _with_other_files(conversion, options)
    _refuse_collisions(conversion, output, reports)
    return conversion, output


def _with_other_files(conversion: Conversion, options: WriteOptions) -> Conversion:
    """Adds the side files and the model card to the plan, and the options that chose them to its settings."""
    exclude = as_list(options.get("exclude"))
    include = as_list(options.get("include"))
    base_model = options.get("card")
    settings = {"card": base_model, "exclude": exclude, "include": include, **hint_settings(options)}
    conversion = with_side_files(conversion, exclude, include)
    conversion = replace(conversion, settings=conversion.settings | settings)

    # A dry run fetches only headers and configs from the Hub, and the card if --card asks for a change to it.
    reads_side_files = conversion.source.origin.is_local or not options.get("dry_run")
    if reads_side_files:
        conversion = scrubbed(conversion)
    if reads_side_files or base_model is not None:
        conversion = plan_card(conversion, base_model)
    return conversion


def _refuse_collisions(conversion: Conversion, output: Path, reports: Sequence[Path]) -> None:
    """Raises if a document would land on an input, or a report on any file that the conversion reads or writes."""
    if conversion.source.is_file:
        for file in conversion.documents:
            refuse_overlap(path_beside(output, file), conversion.inputs)
    written = [output / file for file in conversion.others]
    copied = [Path(conversion.source.origin.label(file)) for file in conversion.sides.copies]
    check_reports(reports, conversion.inputs, [*conversion.input_files, output, *written, *copied])


def path_beside(output: Path, file: str) -> Path:
    """Returns where a document goes when the output is one file, so that no folder holds it."""
    stem = output.name.removesuffix(SUFFIX)
    return output.with_name(f"{stem}.{file}")


def note_occupied_output(conversion: Conversion, output: Path, options: WriteOptions, record: Json) -> None:
    """Adds a note to a dry run's record if something at the output's path would stop a real run."""
    try:
        refuse_occupied(output, conversion.source.is_file, options.get("overwrite", False), conversion.files)
    except InputError as error:
        record["notes"].append(f"A real run would stop: {error}")


def reports_outside(output: Path, reports: Sequence[Path], record: Json) -> list[Path]:
    """Returns the reports that lie outside an output that was not published, and notes the others in the record.

    The output's folder must stay as it was: absent, or an earlier output.
    """
    outside = []
    for path in reports:
        if lies_in(path.resolve(), output.resolve()):
            record["notes"].append(f"{path} lies in the output, which was not written, so it is left out.")
        else:
            outside.append(path)
    return outside
