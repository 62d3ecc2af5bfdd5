"""What the conformance run measured, and what follows from it for a checkpoint. `make engines` writes the table."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.engines.deployment import Case, Deployment
from qconvert.engines.interface import SERVED, TORCHAO
from qconvert.models.layer_table import rows_of

TABLE = Path(__file__).with_name("measured.tsv")
OTHERS = TABLE.with_name("others.tsv")  # mlx-lm, diffusers, and transformers with torchao
SPLIT = "/2"  # after an architecture: its runs at tensor-parallel 2
STACKED = "stacked-"  # before a kin: of experts that are quantized in their stacks


class Form(NamedTuple):
    """How one part of a model is stored."""

    part: str
    kin: str  # equal for forms whose tensors an architecture's loading code cannot tell apart
    scheme: str
    activations: str
    tensors: str

    @property
    def kind(self) -> tuple[str, str]:
        return self.part, self.kin


class Signature(NamedTuple):
    layout: str
    forms: frozenset[Form]
    skips: bool

    @property
    def kinds(self) -> set[tuple[str, str]]:
        return {form.kind for form in self.forms}

    @property
    def is_uneven(self) -> bool:
        """Whether the engine has to tell layers of one kind apart by their names."""
        return self.skips or len({form.scheme for form in self.forms}) > 1


class Run(NamedTuple):
    signature: Signature
    fails_at: Sequence[str] = ()
    problem: str = ""


@dataclass(frozen=True)
class Record:
    """One architecture's runs in one engine. A place is a GPU generation for vLLM, and a version for transformers."""

    places: Sequence[str]  # where the unquantized model loads
    runs: Sequence[Run]

    def failures_like(self, own: Signature) -> list[Run]:
        """The failed runs whose cause this checkpoint has too, as far as their form shows it."""
        failed = [run for run in self.runs if run.fails_at and run.signature.layout == own.layout]
        if any(run.signature == own for run in self.runs):
            return [run for run in failed if run.signature == own]
        return [run for run in failed if run.signature.forms <= own.forms and run.signature.skips <= own.skips]

    def supports(self, own: Signature, places: Sequence[str]) -> bool:
        """Whether it ran so, or else in this layout and in a kin of each form, with no failure that could recur."""
        failed = [run.signature for run in self.runs if not set(places).isdisjoint(run.fails_at)]
        loaded = [run.signature for run in self.runs if set(places).isdisjoint(run.fails_at)]
        if own in loaded:
            return own not in failed
        failed = [each for each in failed if each.layout == own.layout]
        even = [each.kinds for each in failed if not each.is_uneven]
        for each in failed:
            by_names = each.is_uneven and not any(kinds <= each.kinds for kinds in even)
            if own.is_uneven if by_names else each.kinds <= own.kinds:
                return False
        kinds = {kind for each in loaded for kind in each.kinds}
        return own.kinds <= kinds and any(each.layout == own.layout for each in loaded)


def form_of(case: Case, part: str | None = None) -> Form:
    scheme, (height, width) = case.scheme, case.scheme.block
    if scheme.scale_format:
        kin = scheme.name
    elif case.packed:
        kin = "packed"
    else:
        kin = "blocks" if width else "rows" if height else "tensor"
    if case.stacked and case.deployment.layout in (*SERVED, TORCHAO):  # these layouts also hold experts one by one
        kin = STACKED + kin
    return Form(part or case.part, kin, scheme.name, case.activations, "+".join(case.tensors))


def signature_of(deployment: Deployment) -> Signature:
    return Signature(deployment.layout, frozenset(map(form_of, deployment.cases)), deployment.skips)


def _table_of(engine: str) -> Path:
    return OTHERS if engine in ("mlx", "diffusers", "torchao") else TABLE


def version_of(engine: str) -> str:
    return rows_of(_table_of(engine))[engine]


@cache
def signature_numbered(table: Path, number: int) -> Signature:
    layout, skips, *forms = rows_of(table)[str(number)].split("\t")
    return Signature(layout, frozenset(Form(*form.split()) for form in forms), skips == "skips")


@cache
def record_of(engine: str, name: str) -> Record | None:
    """`name` is an architecture, or the part of a model for the reference runs, which try every form."""
    if (row := rows_of(table := _table_of(engine)).get(f"{engine} {name}")) is None:
        return None
    places, loaded, failed = map(json.loads, row.split("\t"))
    runs = [Run(signature_numbered(table, number)) for number in loaded]
    return Record(places, runs + [Run(signature_numbered(table, number), *rest) for number, *rest in failed])


@cache
def reference_runs(engine: str, part: str) -> dict[tuple[str, Form], Run]:
    """By layout and form, on a plain decoder or on a plain mixture of experts."""
    record = record_of(engine, part)
    runs = record.runs if record else ()
    return {(run.signature.layout, form): run for run in runs for form in run.signature.forms if form.part == part}
