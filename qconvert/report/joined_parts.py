"""One record over the several denoisers of a pipeline, whose tensors have the same names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.registry import DENSE

if TYPE_CHECKING:
    from qconvert.engines import Verdict


def prefixes(checkpoint: Checkpoint) -> list[str]:
    """Returns what stands before the tensor names of each part: its folder, or nothing if there is only one part."""
    return [part.root if checkpoint.others else "" for part in checkpoint.parts]


def named_row(prefix: str, row: Json) -> Json:
    """Puts a part's prefix before the row's name, in place, and returns the row."""
    row["name"] = prefix + row["name"]
    return row


def named_findings(prefix: str, findings: Iterable[Finding]) -> list[Finding]:
    """Puts a part's prefix before each finding's subject, unless that is a file, which has its folder already."""
    named = []
    for finding in findings:
        has_prefix = f"/{prefix}" in f"/{finding.subject}/"
        named.append(finding if has_prefix else replace(finding, subject=prefix + finding.subject))
    return named


def joined_layout(layouts: Iterable[str]) -> str:
    """Lists the distinct layouts of the quantized parts, or returns the dense layout if no part is quantized."""
    distinct = dict.fromkeys(layout for layout in layouts if layout != DENSE)
    return ", ".join(distinct) or DENSE


def joined_verdicts(verdicts_by_part: Iterable[Iterable["Verdict"]]) -> list["Verdict"]:
    """Returns each engine's worst verdict over the parts, since it loads the whole only if it loads every part."""
    by_engine: dict[str, list[Verdict]] = {}
    for verdicts in verdicts_by_part:
        for verdict in verdicts:
            by_engine.setdefault(verdict.engine, []).append(verdict)
    return [min(verdicts, key=lambda verdict: verdict.rank) for verdicts in by_engine.values()]
