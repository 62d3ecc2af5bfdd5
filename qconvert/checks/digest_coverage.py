"""What the stored digests cover. Values are held to them as they are read, in `runtime/tile_digests.py`."""

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checks import Checked
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.stored_digests import key_of, read_digests
from qconvert.report.wording import counted


def check_coverage(checkpoint: Checkpoint) -> Checked:
    if not checkpoint.digests:
        return Checked(note="none are stored", ran=False)
    held, findings = set(map(key_of, checkpoint.tensors)), []
    for shard in checkpoint.shards if checkpoint.digests.keys() - held else ():
        if gone := len(read_digests(shard.metadata, shard.file).keys() - held):
            problem = f"it has lost {counted(gone, 'tensor')} since qconvert wrote it, or they were renamed"
            effect, mend = "A loader leaves them uninitialised", "Copy or download that file again"
            findings.append(Finding(FindingCode.DIGEST, shard.file, problem, effect, mend))
    without = len(held - checkpoint.digests.keys())
    return Checked(findings, f"but for {counted(without, 'tensor')} with none" if without else "")
