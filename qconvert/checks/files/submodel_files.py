"""The files of the weights that travel with a model and are only copied, such as a VAE or a text encoder."""

from collections.abc import Iterator
from dataclasses import replace

from qconvert.checkpoint.components import PIPELINE_FILE, listed_components
from qconvert.checkpoint.contents import Checkpoint, folder_of, is_weights
from qconvert.checkpoint.submodels import is_variant
from qconvert.checks import Checked
from qconvert.checks.evidence import FolderEvidence
from qconvert.checks.files.byte_ranges import FilePosition, are_bytes_equal
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode


def check_submodel_files(folder: FolderEvidence) -> Checked:
    """Finds the submodels that are broken, that a pipeline lists and lacks, or that only the source has."""
    if folder.checkpoint.is_file:
        return Checked()
    findings = [*folder.submodels.broken.values(), *_empty_components(folder.checkpoint)]
    for submodel in folder.submodels.sound.values():
        findings += submodel.findings
    if folder.comparable_source:
        findings += _lost_submodels(folder)
        findings += _compare_opaque_weights(folder, folder.comparable_source)
    return Checked(findings)


def lost_part(name: str) -> Finding:
    """Returns the finding for a denoiser, a submodel or a file of one that only the source has."""
    problem = "it is in the source but not in the checkpoint"
    effect = "That part of the model does not load"
    return Finding(FindingCode.MISSING_FILE, name, problem, effect, "Convert the model again")


def _has_file(checkpoint: Checkpoint, file: str) -> bool:
    return checkpoint.origin.size(file) is not None and file not in checkpoint.excluded


def _empty_components(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Yields a warning for each component of a pipeline that has no files, or is a model with no weights."""
    files = [file for file in checkpoint.origin.files if file not in checkpoint.excluded]
    with_files = {file.partition("/")[0] for file in files}
    with_weights = {file.partition("/")[0] for file in files if is_weights(file)}
    for name in listed_components(checkpoint.origin):
        has_config = _has_file(checkpoint, f"{name}/config.json")
        is_model = has_config and "tokenizer" not in name and "processor" not in name
        if name not in with_files or (is_model and name not in with_weights):
            missing = "weights" if is_model else "files"
            problem = f"{PIPELINE_FILE} lists this component, and its {missing} are missing"
            effect = "The pipeline loads only if it is given one from elsewhere"
            yield Finding(FindingCode.MISSING_FILE, f"{name}/", problem, effect, "Copy it from the source", "warning")


def _compared_folders(folder: FolderEvidence) -> set[str]:
    """Returns the subfolders that hold a submodel which both sides have."""
    return {folder_of(name) for name in folder.submodels.sound if name in folder.source_submodels.sound}


def _lost_submodels(folder: FolderEvidence) -> Iterator[Finding]:
    """Yields a finding for each submodel of the source, or its config, that the folder lacks."""
    compared = _compared_folders(folder)
    for name, original in folder.source_submodels.sound.items():
        if name in folder.submodels.sound or name in folder.submodels.broken:
            if original.config_file and not _has_file(folder.checkpoint, original.config_file):
                yield lost_part(original.config_file)
        elif is_variant(name) and folder_of(name) in compared:
            yield replace(lost_part(name), effect="That variant does not load", severity="warning")
        else:
            yield lost_part(name)


def _compare_opaque_weights(folder: FolderEvidence, source: Checkpoint) -> Iterator[Finding]:
    """Holds the source's weights that are not safetensors to their bytes, unless they were saved again as such."""
    with_safetensors = {folder_of(name) for name in folder.submodels.sound}
    resaved_folders = with_safetensors - _compared_folders(folder) - {""}
    for file in folder.source_submodels.opaque:
        if not _has_file(folder.checkpoint, file):
            if folder_of(file) not in resaved_folders:
                yield lost_part(file)
        elif not _is_copy(folder.checkpoint, source, file):
            problem = "it differs from the source's"
            yield Finding(FindingCode.COPY_DIFFERS, file, problem, "The model runs with it", "Copy it again")


def _is_copy(checkpoint: Checkpoint, source: Checkpoint, file: str) -> bool:
    if checkpoint.origin is source.origin:  # as in a conversion, where both are the one file that is to be copied
        return True
    size = checkpoint.origin.files[file]
    if size != source.origin.files[file]:
        return False
    return are_bytes_equal(FilePosition(checkpoint.origin, file), FilePosition(source.origin, file), size)
