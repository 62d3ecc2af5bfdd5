"""Weights that follow another convention than their checkpoint's config, such as an FP8 table among GPTQ layers.

Their own names, dtypes and shapes must settle how they decode. Whether a loader copes depends on what they are.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.layouts.bare import BareReader
from qconvert.layouts.common.interfaces import Catalog, Reader
from qconvert.schemes.scheme import MXFP4, NVFP4
from qconvert.weights.weight import Weight

if TYPE_CHECKING:
    from qconvert.models.model import Model

Objections = Mapping[str, Finding]  # by module: what the config's reader found wrong


def read_alone(reader: Reader, unclaimed: Mapping[str, Tensor], objections: Objections) -> dict[str, Weight | Finding]:
    """For each pair of codes and scale that the config's reader left: its weight, or a better-aimed fault."""
    hints = reader.catalog.hints
    # In every layout that has a config, a vector of scales runs along the outputs.
    bare = BareReader(
        replace(reader.catalog, tensors=unclaimed, hints=replace(hints, scale_axis=hints.scale_axis or "row"))
    )
    found: dict[str, Weight | Finding] = {}
    for name, scale in bare.scales.items():
        module = bare.key(name)
        if scale is None and not hints.unscaled:
            continue
        try:
            weight = bare.pair(name, scale, reader.likely_blocks)
        except BrokenCheckpointError as error:
            if module not in objections or objections[module].code == FindingCode.MISSING_PART:
                found[module] = error.finding
        else:
            if _is_unambiguous(reader, weight):
                found[module] = weight
    return found


def _is_unambiguous(reader: Reader, weight: Weight) -> bool:
    """A damaged weight of the config's own kind must not pass for a sound one of another."""
    scheme = weight.scheme
    assert scheme
    if scheme.element.bits < 8:  # these bytes could be any narrow codes, but for the scales that FP4 comes with
        return scheme in (NVFP4, MXFP4)
    if scheme.element.is_integer and reader.declares(weight.module) and not _is_aside(reader.catalog, weight):
        return False  # it may have lost its zero point, or have fewer bits than its dtype
    # Scales that were cut short or turned can fit blocks of an odd size.
    stated = scheme.block in (reader.catalog.hints.block_size, *reader.likely_blocks)
    return stated or all(size is None or size.bit_count() == 1 for size in scheme.block)


def _whole_name(weight: Weight) -> str:
    """A piece has the role of the table that it is cut from."""
    return f"{weight.module.rpartition('.')[0]}.weight" if weight.inherits else weight.name


def _model(catalog: Catalog, weights: Iterable[Weight]) -> "Model":
    from qconvert.models.model import Model  # rarely needed, and `inspect` has to start quickly

    return Model(catalog.config, {_whole_name(weight): weight.shape for weight in weights})


def _is_aside(catalog: Catalog, weight: Weight) -> bool:
    """Whether it is a table or a draft layer, which a config's rules for linear layers often do not mean."""
    from qconvert.models.roles import Role

    return _model(catalog, [weight]).role(_whole_name(weight)) in (Role.EMBEDDING, Role.DRAFT)


class MixedReader(Reader):
    """The config's reader, for all but the weights that depart from the config."""

    def __init__(self, main: Reader, departures: Mapping[str, tuple[Weight, Finding | None]]) -> None:
        super().__init__(main.catalog)
        self.name, self.main, self.departures = main.name, main, departures
        self.is_fused, self.takes_embeddings = main.is_fused, main.takes_embeddings

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return False

    def modules(self) -> Iterable[str]:
        return dict.fromkeys((*self.main.modules(), *self.departures))

    def weight(self, module: str) -> Weight:
        return self.departures[module][0] if module in self.departures else self.main.weight(module)

    def absences(self) -> Iterable[Finding]:
        return self.main.absences()

    def declares(self, module: str) -> bool | None:
        return None if module in self.departures else self.main.declares(module)

    def findings(self, weights: Sequence[Weight]) -> Iterator[Finding]:
        from qconvert.models.roles import Role

        yield from self.main.findings([weight for weight in weights if weight.module not in self.departures])
        model, tolerated = _model(self.catalog, weights), []
        for weight, objection in (self.departures[w.module] for w in weights if w.module in self.departures):
            role = model.role(_whole_name(weight))
            misfits = objection is not None and objection.code == FindingCode.MISFIT_PART
            # Engines have code of their own for tables, and run without a draft layer.
            uncertain = role in (Role.DRAFT, Role.UNKNOWN, Role.OTHER)
            if role is Role.EMBEDDING or (uncertain and not (misfits and self.main.declares(weight.module))):
                tolerated.append(weight)
            elif objection and objection.code != FindingCode.MISSING_PART:
                yield objection
            else:
                problem = f"it is stored as {weight.scheme_name}, in a form that the config does not describe"
                effect, mend = "Loading fails, or its scales are dropped", "Quantize the model again, in one layout"
                yield Finding(
                    objection.code if objection else FindingCode.BAD_CONFIG, weight.name, problem, effect, mend
                )
        if tolerated:
            first, others = tolerated[0], f", like {len(tolerated) - 1} more weights" if tolerated[1:] else ""
            problem = f"it is stored as {first.scheme_name}, in a form that the config does not describe{others}"
            effect, mend = "Only a loader that expects this can use it", "Check that your engine does"
            yield Finding(FindingCode.MIXED_CONVENTIONS, first.name, problem, effect, mend)
