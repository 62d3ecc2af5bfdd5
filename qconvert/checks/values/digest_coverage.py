"""What the stored digests cover. Values are held to them as they are read, in `runtime/tile_digests.py`."""

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checks import Checked
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.stored_digests import key_of, read_digests
from qconvert.report.wording import counted


def check_coverage(checkpoint: Checkpoint) -> Checked:
    """Finds each shard that has a digest of a tensor that is gone, and notes how many tensors have no digest."""
    if not checkpoint.digests:
        return Checked(note="none are stored", ran=False)
    tensor_keys = {key_of(name) for name in checkpoint.tensors}
    findings = []
    if checkpoint.digests.keys() - tensor_keys:
        for shard in checkpoint.shards:
            lost_keys = read_digests(shard.metadata, shard.file).keys() - tensor_keys
            if lost_keys:
                findings.append(_lost_tensors(shard.file, len(lost_keys)))
    uncovered = len(tensor_keys - checkpoint.digests.keys())
    note = f"but for {counted(uncovered, 'tensor')} with none" if uncovered else ""
    return Checked(findings, note)


def _lost_tensors(file: str, count: int) -> Finding:
    problem = f"it has lost {counted(count, 'tensor')} since qconvert wrote it, or they were renamed"
    effect = "A loader leaves them uninitialised"
    return Finding(FindingCode.DIGEST, file, problem, effect, "Copy or download that file again")
