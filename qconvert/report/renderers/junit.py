"""The record as JUnit XML: a test case for each tensor, the engine that ran, and whatever else a finding names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from xml.etree import ElementTree

from qconvert.io.json_documents import Json
from qconvert.report import variants, wording
from qconvert.report.wording import printable

_FIRST_FIGURE = 2  # of a variant's cells. Its name and its result come before, and its test case shows those


@dataclass
class _Case:
    """What one test case will show."""

    findings: list[Json] = field(default_factory=list)
    output: list[str] = field(default_factory=list)  # lines for system-out
    skipped: str | None = None  # why it was not tested
    refusal: Json | None = None  # the error that stopped the run


def render(record: Json) -> str:
    """Returns the text of the XML file, which has one suite."""
    suite_name = f"qconvert.{record['command']}"
    suite = ElementTree.Element("testsuite", name=suite_name)
    for subject, case in _cases(record).items():
        element = ElementTree.SubElement(suite, "testcase", classname=suite_name, name=printable(subject))
        _fill(element, case)
    totals = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": str(len(suite.findall("testcase/error"))),
        "time": str(record["run"]["seconds"]),
    }
    suite.attrib.update(totals)
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    root = ElementTree.Element("testsuites", totals)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _cases(record: Json) -> dict[str, _Case]:
    """Returns the test cases by name. The first stands for the checkpoint as a whole."""
    why_unread = wording.why_unread(record)
    check_lines = [f"{label}: {line}" for label, line in wording.checks(record)]
    cases = {"checkpoint": _Case(output=check_lines, skipped=why_unread, refusal=record.get("error"))}
    for row in record["tensors"]:
        cases[row["name"]] = _Case(skipped=why_unread)
    if trial := record["summary"].get("engine"):
        cases[trial["name"]] = _Case(output=[wording.engine_result(trial)])
    variant_cases = _variant_cases(record)
    cases |= variant_cases
    for finding in record["findings"]:
        name = _case_name(finding["subject"], variant_cases)
        cases.setdefault(name, _Case()).findings.append(finding)
    return cases


def _variant_cases(record: Json) -> dict[str, _Case]:
    if "variants" not in record["summary"]:
        return {}
    headings, rows = variants.table(record)
    cases = {}
    for row in rows:
        labelled = [f"{heading} {cell}" for heading, cell in zip(headings, row, strict=True)]
        cases[row[0]] = _Case(output=[", ".join(labelled[_FIRST_FIGURE:])])
    return cases


def _case_name(subject: str, variant_names: Iterable[str]) -> str:
    """Returns the variant that a finding's subject starts with, or else the subject itself."""
    for name in variant_names:
        if subject.startswith(f"{name}: "):
            return name
    return subject


def _fill(element: ElementTree.Element, case: _Case) -> None:
    """Adds a case's outcome and output to its element. Findings go in its failure, or else in its output."""
    errors = [finding for finding in case.findings if finding["severity"] == "error"]
    finding_lines = [f"{finding['severity']}: {wording.finding(finding)}" for finding in case.findings]
    if case.refusal:
        ElementTree.SubElement(element, "error", message=printable(case.refusal["message"].removeprefix("error: ")))
    elif errors:
        first = errors[0]
        failure = ElementTree.SubElement(element, "failure", type=first["code"], message=printable(first["problem"]))
        failure.text = "\n".join(map(printable, finding_lines))
    elif case.skipped is not None:
        ElementTree.SubElement(element, "skipped", message=printable(case.skipped))
    output = case.output if errors else case.output + finding_lines
    if output:
        ElementTree.SubElement(element, "system-out").text = "\n".join(map(printable, output))
