"""The gate: the checks that a conversion and `verify` both run, and the record of what they find.

`checklist.py` lists the checks in order. `conversion_record.py` and `verify_record.py` gather the evidence for them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from qconvert.errors import Finding


class Checked(NamedTuple):
    """What one check found."""

    findings: Sequence[Finding] = ()
    note: str = ""  # a few words on what it looked at or, if it did not run, on why not
    ran: bool = True
