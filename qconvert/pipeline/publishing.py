"""The last steps: putting a checked output together, giving it its name, uploading it, and writing the reports."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from qconvert.checkpoint.side_files import CARD_FILE, REPORT_FILE
from qconvert.io.json_documents import Json
from qconvert.options import WriteOptions
from qconvert.output.manifest import manifest
from qconvert.output.staging import Stage, part_path, receipt_path
from qconvert.pipeline.card_writing import stage_card
from qconvert.pipeline.placement import path_beside
from qconvert.plan.conversion import Conversion
from qconvert.plan.files.assemble import documents_of
from qconvert.plan.schedule import Job
from qconvert.report.public import stored_record
from qconvert.report.renderers import json_file
from qconvert.report.writing import write_reports


def check_repository(
    conversion: Conversion, output: Path, jobs: Sequence[Job], stage: Stage, options: WriteOptions
) -> None:
    """Raises, before any work, if the repository of `--push-to-hub` would not take the output."""
    repository = options.get("push_to_hub")
    if repository is None:
        return
    from qconvert.output.push_checks import check_push

    source = conversion.source
    is_converted = all(receipt_path(part_path(stage.parts, job.shard.file)).exists() for job in jobs)
    files = [*conversion.files, *conversion.others]
    single_file = output.name if source.is_file else None
    overwrite = options.get("overwrite", False)
    check_push(repository, source.origin, files, conversion.card, single_file, overwrite, is_converted)


def assemble_output(conversion: Conversion, stage: Stage) -> Path:
    """Puts the whole output together but for its report, and returns its path, which is still inside the stage."""
    source = conversion.source
    documents: dict[str, Iterable[bytes]] = {file: [content] for file, content in conversion.documents.items()}
    for plan in conversion.plans:
        documents |= documents_of(plan)
    shards = {shard.file: part_path(stage.parts, shard.file) for shard in conversion.shards}
    copies = {file: partial(source.origin.copy, file) for file in conversion.sides.copies if file not in documents}
    assembled = stage.assemble(shards, {} if source.is_file else documents, copies)
    if source.origin.is_local:
        for file in conversion.sides.copies:
            stage.narrow_mode(file, Path(source.origin.label(file)))
    return assembled


def publish(
    conversion: Conversion, record: Json, stage: Stage, assembled: Path, options: WriteOptions, run: Json
) -> None:
    """Adds the card and the report to an output that has passed, and gives it its name. No file has one before."""
    is_file = conversion.source.is_file
    if CARD_FILE in conversion.documents:
        stage_card(conversion, record, stage, options)
    if not is_file:
        _stage_report(conversion, record, stage)

    # The upload comes first, so that after a failure the same command resumes.
    repository = options.get("push_to_hub")
    if repository is not None:
        commit = _upload(repository, conversion, record, stage, assembled, quiet=options.get("progress") is None)
        run["pushed"] = {"repository": repository, "commit": commit}

    stage.publish()
    run["published"] = True
    if is_file:
        _save_documents_beside(conversion, stage.shown, record)


def _stage_report(conversion: Conversion, record: Json, stage: Stage) -> None:
    """Writes the record into the output. It has no `run`, so the same conversion gives the same bytes."""
    # The manifest lets a later --overwrite tell what the user added or edited.
    record |= manifest(stage.new, stage.assembled)
    lines = json_file.lines(stored_record(record, conversion.sides))
    stage.add(REPORT_FILE, map(str.encode, lines))


def _upload(repository: str, conversion: Conversion, record: Json, stage: Stage, assembled: Path, quiet: bool) -> str:
    """Pushes the assembled output to the Hub, and returns the commit."""
    from qconvert.output.upload import push
    from qconvert.report.card.model_card import card_of_replaced_weights

    message = f"Add the {conversion.name} weights"
    single_file = stage.shown.name if conversion.source.is_file else None
    correct_card = partial(card_of_replaced_weights, record=record)
    return push(repository, assembled, single_file, stage.overwrite, message, quiet, correct_card)


def _save_documents_beside(conversion: Conversion, output: Path, record: Json) -> None:
    """Saves documents such as a recipe next to an output that is a single file."""
    for file, content in conversion.documents.items():
        path = path_beside(output, file)
        path.write_bytes(content)
        record["notes"].append(f"{path} is saved beside the output.")


def finish(record: Json, run: Json, started: float, reports: Sequence[Path]) -> Json:
    """Gives the record its `run` section, writes the reports and returns it. `started` is from `time.monotonic`."""
    seconds = round(time.monotonic() - started, 3)
    record["run"] = run | {"seconds": seconds}
    write_reports(record, reports)
    return record
