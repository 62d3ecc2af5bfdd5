"""The record as JUnit XML: a test case for each tensor, the engine that ran, and whatever else a finding names."""

from dataclasses import dataclass, field
from xml.etree import ElementTree

from qconvert.io.json_documents import Json
from qconvert.report import variants, wording
from qconvert.report.wording import printable


@dataclass
class Case:
    findings: list[Json] = field(default_factory=list)
    output: list[str] = field(default_factory=list)  # lines for system-out
    skipped: str | None = None  # why it was not tested
    refusal: Json | None = None  # the error that stopped the run


def render(record: Json) -> str:
    name = f"qconvert.{record['command']}"
    suite = ElementTree.Element("testsuite", name=name)
    for subject, case in _cases(record).items():
        _fill(ElementTree.SubElement(suite, "testcase", classname=name, name=printable(subject)), case)
    counts = {
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": str(len(suite.findall("testcase/error"))),
        "time": str(record["run"]["seconds"]),
    }
    suite.attrib |= counts | {"skipped": str(len(suite.findall("testcase/skipped")))}
    root = ElementTree.Element("testsuites", counts)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _cases(record: Json) -> dict[str, Case]:
    unread = wording.why_unread(record)
    checks = [": ".join(line) for line in wording.checks(record)]
    cases = {row["name"]: Case(skipped=unread) for row in record["tensors"]}
    cases = {"checkpoint": Case(output=checks, skipped=unread, refusal=record.get("error"))} | cases
    if engine := record["summary"].get("engine"):
        cases[engine["name"]] = Case(output=[wording.engine_result(engine)])
    names = []
    if "variants" in record["summary"]:
        headings, rows = variants.table(record)
        for row in rows:
            figures = (f"{heading} {cell}" for heading, cell in zip(headings[2:], row[2:], strict=True))
            cases[row[0]] = Case(output=[", ".join(figures)])
            names.append(row[0])
    for finding in record["findings"]:
        subject = next((name for name in names if finding["subject"].startswith(f"{name}: ")), finding["subject"])
        cases.setdefault(subject, Case()).findings.append(finding)
    return cases


def _fill(element: ElementTree.Element, case: Case) -> None:
    errors = [finding for finding in case.findings if finding["severity"] == "error"]
    lines = [f"{finding['severity']}: {wording.finding(finding)}" for finding in case.findings]
    if case.refusal:
        ElementTree.SubElement(element, "error", message=printable(case.refusal["message"].removeprefix("error: ")))
    elif errors:
        first = errors[0]
        failure = ElementTree.SubElement(element, "failure", type=first["code"], message=printable(first["problem"]))
        failure.text = "\n".join(map(printable, lines))
    elif case.skipped is not None:
        ElementTree.SubElement(element, "skipped", message=printable(case.skipped))
    if output := case.output if errors else [*case.output, *lines]:
        ElementTree.SubElement(element, "system-out").text = "\n".join(map(printable, output))
