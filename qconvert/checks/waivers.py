"""Waivers: findings that the user accepts, as CODE or CODE:PATTERN."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json


def checked_waivers(given: str | Iterable[str]) -> tuple[str, ...]:
    """Returns each waiver once, with its code in lower case and no spaces around its parts. Half a one is refused."""
    texts = [given] if isinstance(given, str) else given
    waivers = []
    for text in texts:
        code, colon, pattern = map(str.strip, text.partition(":"))
        if not code or (colon and not pattern):
            raise InputError(f"--waive is {text!r}. Give a finding's code, or CODE:PATTERN such as max-error:*.q_proj.")
        waivers.append(code.lower() + colon + pattern)
    return tuple(dict.fromkeys(waivers))


def _covers(waiver: str, finding: Finding) -> bool:
    """Whether a waiver accepts a finding. Its pattern is a glob for the subject, or for its module or folder."""
    code, _, pattern = waiver.partition(":")
    if code != finding.code or not finding.code.facts.can_be_waived:
        return False
    if pattern in ("", finding.subject):
        return True
    globs = (pattern, f"{pattern}.*", f"{pattern.rstrip('/')}/*")
    return any(fnmatchcase(finding.subject, glob) for glob in globs)


def fails(findings: Iterable[Finding], waivers: Sequence[str]) -> bool:
    """Whether any of the findings is an error that no waiver accepts."""
    for finding in findings:
        if finding.severity == "error" and not any(_covers(waiver, finding) for waiver in waivers):
            return True
    return False


def apply_waivers(
    findings: Iterable[Finding], waivers: Sequence[str], is_final: bool
) -> tuple[list[Finding], list[Json]]:
    """Returns the findings, with the accepted ones as warnings, and each waiver's entry in the record.

    Unless the findings are final, a waiver that matches none may be meant for a check that has yet to run.
    """
    result = []
    counts = dict.fromkeys(waivers, 0)
    for finding in findings:
        matching = [waiver for waiver in counts if _covers(waiver, finding)]
        for waiver in matching:
            counts[waiver] += 1
        if matching:
            finding = replace(finding, severity="warning", mend=f"Waived by --waive {matching[0]}")
        result.append(finding)
    if is_final:
        result += unused_waivers(counts)
    return result, waiver_entries(counts)


def waiver_entries(counts: Mapping[str, int]) -> list[Json]:
    """Returns the record's `waivers`, from the number of findings that each accepted."""
    return [{"waiver": waiver, "findings": count} for waiver, count in counts.items()]


def unused_waivers(counts: Mapping[str, int]) -> list[Finding]:
    """Returns a warning for each waiver that accepted no finding."""
    problem = "this waiver matches no finding"
    effect = "It would hide such a fault in a later release"
    unused = [waiver for waiver, count in counts.items() if not count]
    return [Finding(FindingCode.UNUSED_WAIVER, waiver, problem, effect, "Correct it, or drop it") for waiver in unused]
