"""The flaws in a stored checkpoint's shards and index, weighed by what loaders make of them.

qconvert reads past these with a warning, and a conversion's output has none of them.
"""

import posixpath
from dataclasses import replace

from qconvert.checkpoint.contents import STEMS, SUFFIX, Checkpoint
from qconvert.checks.files.byte_ranges import FilePosition, are_bytes_equal
from qconvert.checks.headers.completeness import check_completeness
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model


def audit_shards(checkpoint: Checkpoint, reading: Reading) -> list[Finding]:
    """Returns the warnings from opening a checkpoint, as errors where loaders would get another model or none."""
    return [_weighed(finding, checkpoint, reading) for finding in checkpoint.findings]


def _weighed(finding: Finding, checkpoint: Checkpoint, reading: Reading) -> Finding:
    match finding.code:
        case FindingCode.STRAY_FILE if posixpath.basename(finding.subject).removesuffix(SUFFIX) in STEMS:
            problem = "it lies beside an index that does not list it"
            effect = "transformers loads it in place of the shards"
            return replace(finding, problem=problem, effect=effect, mend="Remove it", severity="error")
        case FindingCode.NO_INDEX if checkpoint.config_file:
            return replace(finding, severity="error")
        case FindingCode.INDEX_METADATA if checkpoint.config_file == f"{checkpoint.root}config.json":
            return replace(finding, severity="error")
        case FindingCode.DUPLICATE_TENSOR if _has_differing_copy(checkpoint, finding.subject):
            effect = "Loaders read every file, and may take the other copy, which differs"
            return replace(finding, effect=effect, severity="error")
        case FindingCode.UNINDEXED_FILE if _is_needed(finding.subject, checkpoint, reading):
            effect = "transformers does not read it, and leaves its layers uninitialised"
            return replace(finding, effect=effect, severity="error")
    return finding


def _has_differing_copy(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a shard that the index does not choose for this tensor holds it with other bytes."""
    chosen = checkpoint.extent(name)
    chosen_start = FilePosition(checkpoint.origin, chosen.file, chosen.offset)
    for shard in checkpoint.shards:
        if shard.file == chosen.file or name not in shard.offsets:
            continue
        copy_start = FilePosition(checkpoint.origin, shard.file, shard.offsets[name])
        if copy_start.offset + chosen.size > shard.size or not are_bytes_equal(copy_start, chosen_start, chosen.size):
            return True
    return False


def _is_needed(file: str, checkpoint: Checkpoint, reading: Reading) -> bool:
    """Whether the config implies a tensor that only this file has. It implies no draft layer."""
    shapes_elsewhere = {}
    for name, weight in reading.weights.items():
        if checkpoint.shard_of[weight.data.tensor.name].file != file:
            shapes_elsewhere[name] = weight.shape
    with_file = check_completeness(Model(checkpoint.config, reading.weights.shapes), whole=True)
    without_file = check_completeness(Model(checkpoint.config, shapes_elsewhere), whole=True)
    return not set(with_file.findings).issuperset(without_file.findings)
