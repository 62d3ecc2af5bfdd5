"""The record of `compare`, from each variant's own."""

from collections.abc import Mapping, Sequence

from qconvert.checks.thresholds import Thresholds
from qconvert.checks.waivers import unused
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.plan.source import StoredModel
from qconvert.report.record import identity, make_record, versions

KEPT = (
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
)


def joined_record(records: Mapping[str, Json], references: Sequence[StoredModel], thresholds: Thresholds) -> Json:
    """A finding's subject starts with its variant's name. A waiver need match in only one."""
    variants, findings, counts = [], list[Finding](), dict.fromkeys(thresholds.waive, 0)
    for name, record in records.items():
        figures = {key: value for key, value in record["summary"].items() if key in (*KEPT, "logits")}
        variants.append({"name": name, "passed": record["passed"], **figures, "loads": record["loads"]})
        own = (each for each in record["findings"] if each["code"] != FindingCode.UNUSED_WAIVER)
        findings += (Finding.from_json(each | {"subject": f"{name}: {each['subject']}"}) for each in own)
        counts |= {each["waiver"]: counts[each["waiver"]] + each["findings"] for each in record["waivers"]}
    source = identity(references[0].checkpoint)
    return make_record(
        "compare",
        {"variants": variants, "source_bytes": source["bytes"]},
        [],
        [*findings, *(unused(waiver) for waiver, count in counts.items() if not count)],
        waivers=[{"waiver": waiver, "findings": count} for waiver, count in counts.items()],
        versions=versions(),
        source=source,
    )
