"""Every finding, by what it looks at: files and config, completeness, values."""

from collections.abc import Sequence
from typing import NamedTuple

from qconvert.errors import Finding


class Checked(NamedTuple):
    """What one check found."""

    findings: Sequence[Finding] = ()
    note: str = ""  # a few words on what it looked at or, if it did not run, on why not
    ran: bool = True
