"""What the conformance run measured: which forms of checkpoint each engine loaded, for each architecture.

`make engines` writes a table of results into each engine's folder. Its rows are:

- `version`, of the engine;
- `runs NAME`, for an architecture: the places where it loads unquantized, the signatures that loaded, and those that
  failed, each with where and why;
- `signature NUMBER`: a layout, whether layers are skipped, and the storage forms.

A place is a GPU generation for vLLM and SGLang, and a version for any other engine.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.engines.deployment import EXPERTS, LINEAR, Deployment, WeightGroup
from qconvert.engines.interface import SERVED, TORCHAO
from qconvert.models.layer_table import rows_of

SPLIT = "/2"  # after an architecture's name: its runs at tensor-parallel 2
CACHE = "+cache"  # likewise: its runs with scales for the KV cache
STACKED = "stacked-"  # before a family: of experts that are quantized in their stacks


class StorageForm(NamedTuple):
    """How one part of a model is stored."""

    part: str
    family: str  # equal for forms whose tensors an architecture's loading code cannot tell apart
    scheme: str
    activations: str
    tensors: str


class Signature(NamedTuple):
    """All that a run records of a checkpoint, beside its architecture."""

    layout: str
    forms: frozenset[StorageForm]
    skips: bool

    @property
    def families(self) -> set[tuple[str, str]]:
        """The part and the family of each of its forms."""
        return {(form.part, form.family) for form in self.forms}

    @property
    def mixes_schemes(self) -> bool:
        return len({form.scheme for form in self.forms}) > 1

    @property
    def is_uneven(self) -> bool:
        """Whether the engine has to tell layers of one kind apart by their names."""
        return self.skips or self.mixes_schemes

    def includes(self, other: "Signature") -> bool:
        """Whether it has the other's layout and all of its forms."""
        return other.layout == self.layout and other.forms <= self.forms


class Run(NamedTuple):
    """One checkpoint that an engine was given."""

    signature: Signature
    fails_at: Sequence[str] = ()  # the places; none if it loaded everywhere
    problem: str = ""

    def fails_in(self, places: Sequence[str]) -> bool:
        """Whether it failed at one of these places."""
        return any(place in places for place in self.fails_at)


@dataclass(frozen=True)
class History:
    """One architecture's runs in one engine."""

    places: Sequence[str]  # where the unquantized model loads
    runs: Sequence[Run]

    def has_run(self, signature: Signature) -> bool:
        """Whether a checkpoint with exactly this signature was tried."""
        return any(run.signature == signature for run in self.runs)

    def failures_like(self, signature: Signature) -> list[Run]:
        """Returns the failed runs whose cause a checkpoint has too, as far as its signature shows it."""
        failures = [run for run in self.runs if run.fails_at]
        if self.has_run(signature):
            return [run for run in failures if run.signature == signature]
        included = [run for run in failures if signature.includes(run.signature)]
        return [run for run in included if signature.skips or not run.signature.skips]

    def supports(self, signature: Signature, places: Sequence[str]) -> bool:
        """Whether the runs show that a checkpoint loads at these places.

        They do if its very signature loaded. Otherwise its layout and a form of each of its families must have, and
        there must be no failure that could recur in it.
        """
        failed = [run.signature for run in self.runs if run.fails_in(places)]
        loaded = [run.signature for run in self.runs if not run.fails_in(places)]
        if signature in loaded:
            return signature not in failed
        if _could_recur([failure for failure in failed if failure.layout == signature.layout], signature):
            return False
        families: set[tuple[str, str]] = set()
        for success in loaded:
            families |= success.families
        return signature.families <= families and any(success.layout == signature.layout for success in loaded)


def _could_recur(failures: Sequence[Signature], signature: Signature) -> bool:
    """Whether a checkpoint may share the cause of one of these failures in its layout.

    An uneven checkpoint's failure is put down to its layers' names, unless an even one failed with no more families.
    """
    even_failures = [failure.families for failure in failures if not failure.is_uneven]
    for failure in failures:
        is_due_to_names = failure.is_uneven and not any(families <= failure.families for families in even_failures)
        recurs = signature.is_uneven if is_due_to_names else failure.families <= signature.families
        if recurs:
            return True
    return False


def form_of(group: WeightGroup) -> StorageForm:
    """Returns how a group of weights is stored, in the words of the tables."""
    family = _family_of(group)
    # These layouts also hold experts one by one, which an engine loads by other code.
    if group.is_stacked_experts and group.deployment.layout in (*SERVED, TORCHAO):
        family = STACKED + family
    return StorageForm(group.part, family, group.scheme.name, group.activations, "+".join(group.tensors))


def form_as_linear(group: WeightGroup) -> StorageForm:
    """Returns `form_of` the group, with a head or a tower counted as a linear layer like any other."""
    return form_of(group)._replace(part=EXPERTS if group.part == EXPERTS else LINEAR)


def _family_of(group: WeightGroup) -> str:
    if group.scheme.scale_format:
        return group.scheme.name
    if group.is_packed:
        return "packed"
    height, width = group.scheme.block
    if width:
        return "blocks"
    return "rows" if height else "tensor"


def signature_of(deployment: Deployment) -> Signature:
    """Returns what a run of this checkpoint would record of it."""
    return Signature(deployment.layout, frozenset(map(form_of, deployment.groups)), deployment.skips_layers)


def version_of(table: Path) -> str:
    """Returns the version of the engine that gave a table's results."""
    return rows_of(table)["version"]


@cache
def history_of(table: Path, name: str) -> History | None:
    """Returns the runs of an architecture, or None if it has had none.

    `name` may also be a part of a model, for the reference runs, which try every form.
    """
    row = rows_of(table).get(f"runs {name}")
    if row is None:
        return None
    places, loaded, failed = map(json.loads, row.split("\t"))
    runs = [Run(numbered_signature(table, number)) for number in loaded]
    for number, fails_at, problem in failed:
        runs.append(Run(numbered_signature(table, number), fails_at, problem))
    return History(places, runs)


@cache
def numbered_signature(table: Path, number: int) -> Signature:
    """Returns the signature that a table's runs give by this number."""
    layout, skips, *forms = rows_of(table)[f"signature {number}"].split("\t")
    return Signature(layout, frozenset(StorageForm(*form.split()) for form in forms), skips == "skips")


@cache
def reference_runs(table: Path, part: str) -> dict[tuple[str, StorageForm], Run]:
    """Returns the runs on a plain decoder, or on a plain mixture of experts, by layout and form."""
    history = history_of(table, part)
    if history is None:
        return {}
    runs = {}
    for run in history.runs:
        for form in run.signature.forms:
            if form.part == part:
                runs[run.signature.layout, form] = run
    return runs
