"""The record as JUnit XML: a test case for each tensor, the engine that ran, and whatever else a finding names."""

from xml.etree import ElementTree

from qconvert.report import text, variants
from qconvert.report.text import printable
from qconvert.storage.documents import Json


def render(record: Json) -> str:
    cases: dict[str, list[Json]] = {"checkpoint": [], **{row["name"]: [] for row in record["tensors"]}}
    if engine := record["summary"].get("engine"):
        cases[engine["name"]] = []
    headings, rows = variants.table(record) if record["command"] == "compare" else ([], [])
    figures = {row[0]: ", ".join(map(" ".join, zip(headings[2:], row[2:], strict=True))) for row in rows}
    cases |= {name: [] for name in figures}
    for finding in record["findings"]:
        subject = next((name for name in figures if finding["subject"].startswith(f"{name}: ")), finding["subject"])
        cases.setdefault(subject, []).append(finding)
    name, failures = f"qconvert.{record['command']}", 0
    suite = ElementTree.Element("testsuite", name=name)
    for subject, findings in cases.items():
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(subject))
        errors = [finding for finding in findings if finding["severity"] == "error"]
        lines = "\n".join(printable(f"{finding['severity']}: {text.finding(finding)}") for finding in findings)
        if errors:
            failures += 1
            ElementTree.SubElement(
                case, "failure", type=errors[0]["code"], message=printable(errors[0]["problem"])
            ).text = lines
        said = [printable(text.engine_result(engine))] if engine and subject == engine["name"] else []
        said += [printable(": ".join(line)) for line in text.checks(record)] if subject == "checkpoint" else []
        said += [printable(figures[subject])] if subject in figures else []
        if said := said + ([lines] if findings and not errors else []):
            ElementTree.SubElement(case, "system-out").text = "\n".join(said)
    counts = {"tests": str(len(cases)), "failures": str(failures), "errors": "0", "time": str(record["run"]["seconds"])}
    suite.attrib |= counts
    root = ElementTree.Element("testsuites", counts)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
