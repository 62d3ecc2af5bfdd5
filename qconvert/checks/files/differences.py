"""The two findings that any comparison of a side file with its source's can give."""

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode


def lost_file(file: str) -> Finding:
    """Returns the finding for a side file that only the source has."""
    problem = "it is in the source but not in the checkpoint"
    effect = "Loaders fail, or fall back on a default"
    return Finding(FindingCode.MISSING_FILE, file, problem, effect, "Copy it from the source")


def differing_file(file: str, problem: str) -> Finding:
    """Returns the finding for a side file that does not mean what the source's does."""
    effect = "The model is given other inputs, or run otherwise"
    mend = "Copy the source's, or waive it if it is intended"
    return Finding(FindingCode.SIDE_FILE_DIFFERS, file, problem, effect, mend)
