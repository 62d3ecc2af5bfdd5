"""What a conformance run has changed in the tables, such as for a new version of an engine."""

from collections import defaultdict
from typing import NamedTuple

from qconvert.engines import ENGINES
from qconvert.models.layer_table import rows_of
from tools.conformance.results import SERVING, read_results


class Snapshot(NamedTuple):
    versions: list  # as the results have them
    layers: dict  # by engine, the rows of its table of layers
    results: dict  # by source and case


def snapshot():
    versions, rows = read_results()
    layers = {engine: dict(rows_of(ENGINES[engine].known.layers.path)) for engine in SERVING}
    return Snapshot(versions, layers, {(row.source, row.case): row for row in rows})


def between(before, after):
    """Yields a line for each kind of change in each engine."""
    for engine, old_version, new_version in zip(SERVING, before.versions[2:], after.versions[2:], strict=True):
        title = ENGINES[engine].title
        if old_version != new_version:
            yield f"{title}: {old_version} is now {new_version}."
        for what, names in _changed_classes(before.layers[engine], after.layers[engine]).items():
            yield f"{title}, {what} ({len(names)}): {', '.join(names)}"
        for key, row in after.results.items():
            old = before.results.get(key)
            if old and {old.loads(engine), row.loads(engine)} == {True, False}:
                outcome = "now loads" if row.loads(engine) else f"now fails: {row.problem(engine)}"
                yield f"{title}: {row.source} {row.case} {outcome}"


def _changed_classes(before, after):
    changed = defaultdict(list)
    for name in sorted(before.keys() | after.keys()):
        old, new = before.get(name, ""), after.get(name, "")
        was_built, is_built = old.startswith("{"), new.startswith("{")
        if was_built and is_built and old != new:
            changed["layers changed"].append(name)
        elif was_built != is_built:
            changed["layers now known" if is_built else "layers no longer known"].append(name)
        elif not old or not new:
            changed["new, and not tried" if new else "gone"].append(name)
    return changed
