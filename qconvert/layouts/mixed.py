"""Weights that follow another convention than their checkpoint's config, such as an FP8 table among GPTQ layers.

Their own names, dtypes and shapes must settle how they decode. Whether a loader copes depends on what they are.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.bare import BareReader
from qconvert.layouts.common.input_rounding import Rounding
from qconvert.layouts.common.lazy_model import model_of
from qconvert.layouts.common.reader_and_writer import Catalog, Reader
from qconvert.models.roles import Role
from qconvert.schemes.scheme import MXFP4, NVFP4
from qconvert.weights.weight import Weight

if TYPE_CHECKING:
    from qconvert.models.model import Model


class Departure(NamedTuple):
    """A weight that is not stored as the config says, and what the config's reader found wrong with it, if anything."""

    weight: Weight
    objection: Finding | None


def read_unclaimed(
    reader: Reader, unclaimed: Mapping[str, Tensor], objections: Mapping[str, Finding]
) -> dict[str, Weight | Finding]:
    """Returns, by module, the weight of each pair of codes and scale that the config's reader left, or its fault.

    `objections` has what that reader found wrong with each module. A fault is returned only where it says more.
    """
    # In every layout that has a config, a vector of scales runs along the outputs.
    hints = replace(reader.catalog.hints, scale_axis=reader.catalog.hints.scale_axis or "row")
    bare = BareReader(replace(reader.catalog, tensors=unclaimed, hints=hints))
    outcomes: dict[str, Weight | Finding] = {}
    for name, scale_name in bare.scale_names.items():
        if scale_name is None and not hints.unscaled:
            continue
        module = bare.module_of(name)
        try:
            weight = bare.read_pair(name, scale_name, likely=reader.likely_blocks)
        except BrokenCheckpointError as error:
            if module not in objections or objections[module].code == FindingCode.MISSING_PART:
                outcomes[module] = error.finding
            continue
        if _is_unambiguous(reader, weight):
            outcomes[module] = weight
    return outcomes


def _is_unambiguous(reader: Reader, weight: Weight) -> bool:
    """Returns whether this is surely a sound weight of another convention, and no damaged one of the config's own."""
    scheme = weight.scheme
    assert scheme
    if scheme.element.bits < 8:  # these bytes could be any narrow codes, but for the scales that FP4 comes with
        return scheme in (NVFP4, MXFP4)
    if scheme.element.is_integer and reader.declares(weight.module) and not _is_table_or_draft(reader.catalog, weight):
        return False  # it may have lost its zero point, or have fewer bits than its dtype
    if scheme.block == reader.catalog.hints.block_size or scheme.block in reader.likely_blocks:
        return True
    # Scales that were cut short or turned can fit blocks of an odd size.
    return all(size is None or size.bit_count() == 1 for size in scheme.block)


def _is_table_or_draft(catalog: Catalog, weight: Weight) -> bool:
    """Returns whether it is a table or a draft layer, which a config's rules for linear layers often do not mean."""
    model = _model_with(catalog, [weight])
    return model.role(_whole_name(weight)) in (Role.EMBEDDING, Role.DRAFT)


def _model_with(catalog: Catalog, weights: Iterable[Weight]) -> "Model":
    return model_of(catalog.config, {_whole_name(weight): weight.shape for weight in weights})


def _whole_name(weight: Weight) -> str:
    """Returns the name that gives a weight its role, which for a piece is that of the table that it is cut from."""
    if weight.inherits:
        table = weight.module.rpartition(".")[0]
        return f"{table}.weight"
    return weight.name


class MixedReader(Reader):
    """Answers as the config's reader does, for all but the weights that depart from the config."""

    def __init__(self, main: Reader, departures: Mapping[str, Departure]) -> None:
        super().__init__(main.catalog)
        self.main = main
        self.departures = departures  # by module
        self.name = main.name
        self.is_fused = main.is_fused
        self.takes_embeddings = main.takes_embeddings

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return False

    def modules(self) -> Iterable[str]:
        return dict.fromkeys([*self.main.modules(), *self.departures])

    def weight(self, module: str) -> Weight:
        if module in self.departures:
            return self.departures[module].weight
        return self.main.weight(module)

    def absences(self) -> Iterable[Finding]:
        return self.main.absences()

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.module in self.departures:
            return BareReader(self.catalog).input_rounding(weight)
        return self.main.input_rounding(weight)

    def cache_settings(self) -> Json | str | None:
        return self.main.cache_settings()

    def attention_settings(self) -> Json | None:
        return self.main.attention_settings()

    def declares(self, module: str) -> bool | None:
        return None if module in self.departures else self.main.declares(module)

    def findings(self, weights: Sequence[Weight]) -> Iterator[Finding]:
        yield from self.main.findings([weight for weight in weights if weight.module not in self.departures])
        model = _model_with(self.catalog, weights)
        departures = [self.departures[weight.module] for weight in weights if weight.module in self.departures]
        tolerated = []
        for departure in departures:
            if self._may_load(departure, model.role(_whole_name(departure.weight))):
                tolerated.append(departure.weight)
            else:
                yield _fault_of(departure)
        if tolerated:
            yield _warning_for(tolerated)

    def _may_load(self, departure: Departure, role: Role) -> bool:
        """Returns whether an engine may cope. They have code of their own for tables, and run without a draft layer."""
        if role is Role.EMBEDDING:
            return True
        if role not in (Role.DRAFT, Role.UNKNOWN, Role.OTHER):
            return False
        weight, objection = departure
        is_misfit = objection is not None and objection.code == FindingCode.MISFIT_PART
        return not (is_misfit and self.main.declares(weight.module))


def _undescribed(weight: Weight) -> str:
    return f"it is stored as {weight.scheme_name}, in a form that the config does not describe"


def _fault_of(departure: Departure) -> Finding:
    """Returns the error for a departure that no loader copes with."""
    weight, objection = departure
    if objection and objection.code != FindingCode.MISSING_PART:
        return objection
    return Finding(
        objection.code if objection else FindingCode.BAD_CONFIG,
        weight.name,
        problem=_undescribed(weight),
        effect="Loading fails, or its scales are dropped",
        mend="Quantize the model again, in one layout",
    )


def _warning_for(weights: Sequence[Weight]) -> Finding:
    """Returns one warning for all the departures that some loader may cope with."""
    problem = _undescribed(weights[0])
    if len(weights) > 1:
        problem += f", like {len(weights) - 1} more weights"
    return Finding(
        FindingCode.MIXED_CONVENTIONS,
        weights[0].name,
        problem=problem,
        effect="Only a loader that expects this can use it",
        mend="Check that your engine does",
    )
