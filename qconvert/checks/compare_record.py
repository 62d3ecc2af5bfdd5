"""The record of `compare`, from each variant's own."""

from collections.abc import Iterator, Mapping, Sequence

from qconvert.checks.thresholds import Thresholds
from qconvert.checks.waivers import unused_waivers, waiver_entries
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.plan.source import StoredModel
from qconvert.report.record import identity, make_record, versions

# The entries of a variant's summary that its row in the comparison keeps.
COMPARED_FIGURES = (
    "layout",
    "schemes",
    "precisions",
    "kv_cache",
    "source_schemes",
    "bytes",
    "bits_per_weight",
    "quantized_share",
    "relative_error",
    "max_relative_error",
    "transform",
    "logits",
)


def joined_record(records: Mapping[str, Json], references: Sequence[StoredModel], thresholds: Thresholds) -> Json:
    """Returns one record from those of the variants, which are given by name. A waiver need match in only one."""
    variants = []
    findings: list[Finding] = []
    waiver_counts = dict.fromkeys(thresholds.waive, 0)
    for name, record in records.items():
        figures = {key: value for key, value in record["summary"].items() if key in COMPARED_FIGURES}
        variants.append({"name": name, "passed": record["passed"], **figures, "loads": record["loads"]})
        findings += _findings_of_variant(name, record)
        for entry in record["waivers"]:
            waiver_counts[entry["waiver"]] += entry["findings"]
    findings += unused_waivers(waiver_counts)
    source = identity(references[0].checkpoint)
    summary = {"variants": variants, "source_bytes": source["bytes"]}
    return make_record(
        "compare", summary, [], findings, waivers=waiver_entries(waiver_counts), versions=versions(), source=source
    )


def _findings_of_variant(name: str, record: Json) -> Iterator[Finding]:
    """Yields a variant's findings, with its name before each subject."""
    for entry in record["findings"]:
        if entry["code"] != FindingCode.UNUSED_WAIVER:
            yield Finding.from_json(entry | {"subject": f"{name}: {entry['subject']}"})
