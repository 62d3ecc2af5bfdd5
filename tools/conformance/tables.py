"""Writes each engine's table of results, which ships with the product, from the rows of the conformance run."""

import re

from qconvert.engines import ENGINES, conformance
from qconvert.engines.serving.evidence import draft_signature_of
from qconvert.engines.serving.knowledge import GPUS
from qconvert.engines.serving.layers import DRAFT
from qconvert.engines.transformers import evidence as in_transformers
from tools.conformance.engine_tables import read_histories, write_histories
from tools.conformance.results import COLUMNS, FAILS, LOADS, SOURCE
from tools.conformance.roster import REFERENCES, class_of, is_split_on_one_gpu

RESULTS = {
    "transformers": in_transformers.RESULTS,
    "vllm": ENGINES["vllm"].known.results,
    "sglang": ENGINES["sglang"].known.results,
}


def _places_with(outcome, outcomes, engine, places):
    return [place for place, each in zip(places, outcomes[COLUMNS[engine]], strict=True) if each == outcome]


def _architecture(engine, deployment):
    return deployment.model.type if engine == "transformers" else deployment.model.class_name


def _is_explained(engine, row, deployment):
    """Whether the rules explain a failure, which then says nothing of the architecture: another shape may load."""
    objections = [each for each in ENGINES[engine].objections(deployment) if each.loads is False]
    if engine == "transformers":
        return bool(objections)
    failing = set(_places_with(FAILS, row.outcomes, engine, GPUS))
    explained = {gpu for each in objections for gpu in GPUS if not (each.gpus or {}).get(gpu)}
    return bool(objections) and failing <= explained


def write_measured(versions, rows, deployments, keeps_others):
    """`deployments` has each measuring row's output as it reads back, by source and case.

    With `keeps_others`, the architectures that have none of them keep their records.
    """
    short = [".".join(version.split(".")[:2]) for version in versions]
    _write_results("transformers", short[1], short[:2], rows, deployments, keeps_others)
    _write_results("vllm", short[2], GPUS, rows, deployments, keeps_others)
    _write_results("sglang", short[3], GPUS, rows, deployments, keeps_others)


def _suffix(row, deployment):
    """Returns what follows the architecture's name in the history that this row belongs to."""
    if row.source.endswith(DRAFT):
        return DRAFT
    if "kv_cache" in row.case:
        return conformance.CACHE
    return conformance.SPLIT if deployment.ranks > 1 else ""


def _write_results(engine, version, places, rows, deployments, keeps_others):
    table = RESULTS[engine]
    signature_of = in_transformers.signature_of if engine == "transformers" else conformance.signature_of
    stored = read_histories(table) if keeps_others else {}
    controls = {row.source: row for row in rows if row.case == SOURCE}
    tried = [row for row in rows if (row.source, row.case) in deployments and row.loads(engine) is not None]
    if engine == "transformers":  # its rules speak of the KV cache
        tried = [row for row in tried if "kv_cache" not in row.case]
    histories = {}

    def add(name, row):
        deployment = deployments[row.source, row.case]
        signature = draft_signature_of(deployment) if name.endswith(DRAFT) else signature_of(deployment)
        failing = _places_with(FAILS, row.outcomes, engine, places)
        loading = _places_with(LOADS, controls[row.source].outcomes, engine, places)
        if failing and deployment.ranks > 1 and is_split_on_one_gpu(row.source):
            failing = loading
        history = histories.setdefault(name, conformance.History(loading, []))
        history.runs.append(conformance.Run(signature, failing, row.problem(engine)))

    # The reference runs go first, since the rules read them.
    parts = {name: part for part, name in REFERENCES.items()}
    for row in tried:
        if row.source in parts and not re.search("skip=|set=|ranks=|kv_cache=", row.case):
            add(parts[row.source], row)
    write_histories(table, version, histories)
    for row in tried:
        deployment = deployments[row.source, row.case]
        suffix = _suffix(row, deployment)
        if row.loads(engine) or suffix == conformance.CACHE or not _is_explained(engine, row, deployment):
            add(_architecture(engine, deployment) + suffix, row)
    renewed = {_architecture(engine, deployment) for deployment in deployments.values()}
    kept = {
        name: history
        for name, history in stored.items()
        if class_of(name.removesuffix(conformance.SPLIT)) not in renewed
    }
    write_histories(table, version, kept | histories)
