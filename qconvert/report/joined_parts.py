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
    """What stands before the names in each part. A lone model needs nothing."""
    return [part.root if checkpoint.others else "" for part in checkpoint.parts]


def named_row(prefix: str, row: Json) -> Json:
    row["name"] = prefix + row["name"]
    return row


def named_findings(prefix: str, findings: Iterable[Finding]) -> list[Finding]:
    """A subject that is a file has its folder already."""
    return [
        each if f"/{prefix}" in f"/{each.subject}/" else replace(each, subject=prefix + each.subject)
        for each in findings
    ]


def joined_layout(layouts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(layout for layout in layouts if layout != DENSE)) or DENSE


def joined_verdicts(each: Iterable[Iterable["Verdict"]]) -> list["Verdict"]:
    """An engine loads the whole if it loads every part."""
    by_engine: dict[str, list[Verdict]] = {}
    for verdicts in each:
        for verdict in verdicts:
            by_engine.setdefault(verdict.engine, []).append(verdict)
    return [min(found, key=lambda verdict: verdict.rank) for found in by_engine.values()]
