"""Waivers: findings that the user accepts, as CODE or CODE:PATTERN."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json


def checked_waivers(given: str | Iterable[str]) -> tuple[str, ...]:
    waivers = []
    for waiver in [given] if isinstance(given, str) else given:
        code, colon, pattern = map(str.strip, waiver.partition(":"))
        if not code or (colon and not pattern):
            raise InputError(
                f"--waive is {waiver!r}. Give a finding's code, or CODE:PATTERN such as max-error:*.q_proj."
            )
        waivers.append(code.lower() + colon + pattern)
    return tuple(dict.fromkeys(waivers))


def covers(waiver: str, finding: Finding) -> bool:
    """The pattern is a glob for the subject, or for the module or folder that holds it."""
    code, _, pattern = waiver.partition(":")
    if code != finding.code or not finding.code.facts.can_be_waived:
        return False
    return pattern in ("", finding.subject) or any(
        fnmatchcase(finding.subject, glob) for glob in (pattern, f"{pattern}.*", f"{pattern.rstrip('/')}/*")
    )


def fails(findings: Iterable[Finding], waivers: Sequence[str]) -> bool:
    return any(each.severity == "error" and not any(covers(w, each) for w in waivers) for each in findings)


def waive(findings: Iterable[Finding], waivers: Sequence[str], is_final: bool) -> tuple[list[Finding], list[Json]]:
    """The findings, with the accepted ones as warnings, and each waiver's entry in the record.

    Unless the findings are final, a waiver may be meant for a check that has yet to run.
    """
    result, counts = [], dict.fromkeys(waivers, 0)
    for finding in findings:
        matched = [waiver for waiver in waivers if covers(waiver, finding)]
        counts |= {waiver: counts[waiver] + 1 for waiver in matched}
        if matched:
            finding = replace(finding, severity="warning", mend=f"Waived by --waive {matched[0]}")
        result.append(finding)
    result += [unused(waiver) for waiver, count in counts.items() if is_final and not count]
    return result, [{"waiver": waiver, "findings": count} for waiver, count in counts.items()]


def unused(waiver: str) -> Finding:
    problem, effect = "this waiver matches no finding", "It would hide such a fault in a later release"
    return Finding(FindingCode.UNUSED_WAIVER, waiver, problem, effect, "Correct it, or drop it")
