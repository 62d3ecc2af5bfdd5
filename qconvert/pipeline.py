"""The pipeline: read, plan, run, check, publish. Verification is the same, with nothing to run or publish.

NumPy and the kernels are imported only once there is work for them, so that a dry run or a refusal is quick.
"""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qconvert.checkpoint.contents import SUFFIX
from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.side_files import CARD_FILE, REPORT_FILE
from qconvert.checks.conversion_record import check_dry_run, check_jobs, check_output
from qconvert.checks.thresholds import Thresholds
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inputs.locate import Source
from qconvert.io.json_documents import Json
from qconvert.options import (
    GateOptions,
    ReadOptions,
    WriteOptions,
    advancing,
    globs_of,
    hint_settings,
    hints_of,
    machine_of,
    reports_of,
    thresholds_of,
)
from qconvert.output.destination import output_for, refuse_occupied, refuse_overlap
from qconvert.output.overwrite import manifest
from qconvert.output.staging import Stage, part_path, receipt_path
from qconvert.plan.conversion import Conversion, with_side_files
from qconvert.plan.files.assemble import documents_of
from qconvert.plan.files.scrubbing import scrubbed
from qconvert.plan.schedule import schedule
from qconvert.plan.source import StoredModel, open_parts
from qconvert.report.joined_parts import named_findings, prefixes
from qconvert.report.public import stored_record
from qconvert.report.renderers import json_file
from qconvert.report.writing import check_reports, write_reports
from qconvert.schemes.formats import Format

if TYPE_CHECKING:
    from qconvert.checks.verify_record import Verification
    from qconvert.inference.trial.engine_trial import Tried


class KlThreshold(NamedTuple):
    limit: float
    start: Callable[[], Callable[[StoredModel], "Tried"]]  # runs the source, and gives what holds a model to it


def convert(plan: Callable[[], Conversion], options: WriteOptions, kl: KlThreshold | None = None) -> Json:
    """Returns the record. `plan` reads the source and plans, and is all that tells one verb from another."""
    started, thresholds, reports = (
        time.monotonic(),
        thresholds_of(options, kl.limit if kl else None),
        reports_of(options),
    )
    conversion, output = _place(plan(), options)
    run: Json = {"output": str(output), "dry_run": bool(options.get("dry_run")), "published": False}
    if run["dry_run"]:
        record = check_dry_run(conversion, thresholds)
        try:
            refuse_occupied(output, conversion.source.is_file, options.get("overwrite", False), conversion.files)
        except InputError as error:
            record["notes"].append(f"A real run would stop: {error}")
    else:
        record = _run_check_publish(conversion, output, thresholds, kl, options, run)
    if not run["published"]:  # the folder must stay as it was: absent, or an earlier output
        inside = [path for path in reports if path.resolve().is_relative_to(output.resolve())]
        record["notes"] += [f"{path} lies in the output, which was not written, so it is left out." for path in inside]
        reports = [path for path in reports if path not in inside]
    return finish(record, run, started, reports)


def verify(verification: "Verification", options: GateOptions, run: Json) -> Json:
    """Returns the record of a checkpoint that has been read and paired with its source, and fills in `run`."""
    from qconvert.checks.verify_record import check_checkpoint
    from qconvert.runtime.workers import workers_for

    with workers_for(options.get("ray"), *machine_of(options), verification.batches) as workers:
        run |= workers.description
        advance = advancing(options.get("progress"), workers.size)
        measurements = workers.check(verification.batches, *verification.origins, advance)
    record = check_checkpoint(verification, measurements)
    record["options"] |= hint_settings(options)
    return record


def compare(verifications: Sequence["Verification"], options: ReadOptions, run: Json) -> list[Json]:
    """`verify`, for several checkpoints with one source."""
    from qconvert.checks.verify_record import check_checkpoint
    from qconvert.runtime.measure.several_checkpoints import run_comparison
    from qconvert.runtime.workers import workers_for

    if not verifications or not (source := verifications[0].source):
        return []
    plans, origins = [each.batches for each in verifications], [each.origins[0] for each in verifications]
    with workers_for(None, *machine_of(options), [batch for plan in plans for batch in plan]) as workers:
        run |= workers.description
        advance = advancing(options.get("progress"), workers.size)
        measurements = run_comparison(plans, origins, source.origin, workers.device, advance)
    return list(map(check_checkpoint, verifications, measurements))


def read(
    source: Source,
    options: ReadOptions,
    adapter: Source | None = None,
    dtype: Format | None = None,
    named: Collection[str] = (),
) -> list[StoredModel]:
    """Headers and configs, as weights: of the model, or of a pipeline's denoisers and `named` text encoders."""
    parts = open_parts(source, options.get("revision"), hints_of(options), named)
    for part, prefix in zip(parts, prefixes(parts[0].checkpoint), strict=True):
        for fault in named_findings(prefix, part.reading.faults):
            raise BrokenCheckpointError(fault)
    if adapter is not None:
        from qconvert.inputs.adapter_folder import open_adapter
        from qconvert.plan.steps.adapter.step import adapted

        if len(parts) > 1:
            raise InputError(f"--adapter is for one model, and this pipeline has {len(parts)} denoisers. Name one.")
        parts = [adapted(parts[0], open_adapter(adapter))]
    return [part.in_dtype(dtype) for part in parts] if dtype else parts


def _place(conversion: Conversion, options: WriteOptions) -> tuple[Conversion, Path]:
    """The rest of the plan: where the output goes, and what travels with it. Nothing may land on an input."""
    machine_of(options)
    output, reports = output_for(conversion.source, options.get("output"), conversion.name), reports_of(options)
    refuse_overlap(output, conversion.inputs)
    exclude, include = globs_of(options.get("exclude")), globs_of(options.get("include"))
    asked = {"card": options.get("card"), "exclude": exclude, "include": include, **hint_settings(options)}
    conversion = replace(with_side_files(conversion, exclude, include), settings=conversion.settings | asked)
    if conversion.source.origin.is_local or not options.get("dry_run"):  # or else only headers and configs are fetched
        conversion = _with_card(scrubbed(conversion), options.get("card"))
    elif options.get("card") is not None:
        conversion = _with_card(conversion, options.get("card"))
    own = [output, *(output / file for file in conversion.others)]
    if conversion.source.is_file:
        for file in conversion.documents:
            refuse_overlap(_beside(output, file), conversion.inputs)
    copied = [Path(conversion.source.origin.label(file)) for file in conversion.sides.copies]
    check_reports(reports, conversion.inputs, [*conversion.input_files, *own, *copied])
    return conversion, output


def _with_card(conversion: Conversion, base: str | None) -> Conversion:
    """With the card among its documents, less local paths. Its claims and figures wait for the record."""
    source, content = conversion.source, conversion.card
    if base is not None and (not is_hub_id(base) or source.is_file):
        raise InputError(f"--card is {base!r}. It takes the base model's org/name, and needs a folder as the source.")
    if base is None and content is None:
        return conversion
    from qconvert.report.card.model_card import check_card, public_card

    if base is not None:
        check_card(content or b"", source.origin.label(CARD_FILE))
    card = public_card(content or b"", map(str, conversion.inputs), bool(source.origin.revision))
    return replace(conversion, documents={**conversion.documents, CARD_FILE: card})


def _beside(output: Path, file: str) -> Path:
    """Where a document goes when the output is one file, and no folder holds it."""
    return output.with_name(f"{output.name.removesuffix(SUFFIX)}.{file}")


def _run_check_publish(
    conversion: Conversion,
    output: Path,
    thresholds: Thresholds,
    kl: KlThreshold | None,
    options: WriteOptions,
    run: Json,
) -> Json:
    from qconvert.runtime.workers import workers_for

    source, overwrite = conversion.source, options.get("overwrite", False)
    # What headers, configs and side files can show is shown before any work.
    jobs, checks, refusal = check_jobs(conversion, map(schedule, conversion.plans), thresholds)
    if refusal:
        return refusal
    stage = Stage(output, source.is_file, overwrite, conversion.files)
    # The repository, the cluster and the device are checked outside the stage, where a refusal costs no finished shard.
    if (repository := options.get("push_to_hub")) is not None:
        from qconvert.output.upload import check_push

        converted = all(receipt_path(part_path(stage.parts, job.shard.file)).exists() for job in jobs)
        names, single = [*conversion.files, *conversion.others], output.name if source.is_file else None
        check_push(repository, source.origin, names, conversion.card, single, overwrite, converted)
    hold = kl.start() if kl else None  # first, so that a source that does not run costs no conversion
    calibrated, batches = None, [batch for job in jobs for batch in job.batches]
    device, threads = machine_of(options)
    if conversion.gptq:
        from qconvert.methods.gptq.layer_pass import choose_codes, choose_device

        model_device = choose_device(device, threads)
        if device != "reference":
            device = "cpu"  # the jobs only write and check what was chosen, which needs none of our GPU kernels
    with workers_for(options.get("ray"), device, threads, batches) as workers, stage:
        run |= workers.description
        if conversion.gptq:  # it chooses codes and scales, which the jobs then write and check like any others
            counting = partial(advancing, options.get("progress"))
            jobs, calibrated = choose_codes(*conversion.gptq, jobs, stage.layers, model_device, counting)
            run |= {"device": model_device.name, "device_reason": model_device.reason}
            run["resumed_layers"] = calibrated.resumed
        start = partial(advancing, options.get("progress"), workers.size)
        measurements, run["resumed_files"] = workers.convert(jobs, source, stage, conversion.sides.copies, start)
        assembled = cache(partial(_assemble, conversion, stage))
        run_model = (lambda: hold(read(assembled(), {})[0])) if hold else None
        record = check_output(conversion, jobs, measurements, checks, thresholds, calibrated, run_model)
        if record["passed"]:
            _publish(conversion, record, stage, assembled(), options, run)
    return record


def _assemble(conversion: Conversion, stage: Stage) -> Path:
    """The whole output but for its report, still inside the stage."""
    source = conversion.source
    documents: dict[str, Iterable[bytes]] = {file: [content] for file, content in conversion.documents.items()}
    for plan in conversion.plans:
        documents |= documents_of(plan)
    shards = {shard.file: part_path(stage.parts, shard.file) for shard in conversion.shards}
    copies = {file: partial(source.origin.copy, file) for file in conversion.sides.copies if file not in documents}
    ready = stage.assemble(shards, {} if source.is_file else documents, copies)
    if source.origin.is_local:
        for file in conversion.sides.copies:
            stage.narrow_mode(file, Path(source.origin.label(file)))
    return ready


def _publish(conversion: Conversion, record: Json, stage: Stage, ready: Path, options: WriteOptions, run: Json) -> None:
    """Only now does any file get its name."""
    source, output, repository = conversion.source, stage.shown, options.get("push_to_hub")
    if CARD_FILE in conversion.documents:
        _add_card(conversion, record, stage, options)
    if not source.is_file:
        record |= manifest(stage.new, stage.assembled)  # so that --overwrite can tell what the user added or edited
        # The stored report leaves out `run`, so that the same conversion gives the same folder, byte for byte.
        stage.add(REPORT_FILE, map(str.encode, json_file.lines(stored_record(record, conversion.sides))))
    if repository is not None:  # first, so that after a failure the command resumes
        from qconvert.output.upload import push
        from qconvert.report.card.model_card import card_of_replaced_weights

        message, quiet = f"Add the {conversion.name} weights", options.get("progress") is None
        single = output.name if source.is_file else None
        correct_card = partial(card_of_replaced_weights, record=record)
        commit = push(repository, ready, single, stage.overwrite, message, quiet, correct_card)
        run["pushed"] = {"repository": repository, "commit": commit}
    stage.publish()
    run["published"] = True
    for file, content in conversion.documents.items() if source.is_file else ():
        beside = _beside(output, file)
        beside.write_bytes(content)
        record["notes"].append(f"{beside} is saved beside the output.")


def _add_card(conversion: Conversion, record: Json, stage: Stage, options: WriteOptions) -> None:
    from qconvert.report.card.model_card import updated_card

    base, repository = options.get("card"), options.get("push_to_hub")
    card = updated_card(conversion.documents[CARD_FILE], base, record, repository, conversion.plans[0].model.class_name)
    stage.add(CARD_FILE, [card])
    if base is None and card != replace(conversion, documents={}).card:
        record["notes"].append(f"{CARD_FILE} is rewritten, without its local paths or claims that no longer hold.")


def finish(record: Json, run: Json, started: float, reports: Sequence[Path]) -> Json:
    record["run"] = run | {"seconds": round(time.monotonic() - started, 3)}
    write_reports(record, reports)
    return record
