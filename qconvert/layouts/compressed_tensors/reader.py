"""Reading compressed-tensors' weights, as today's releases and older ones store them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.cache_settings import declared_cache
from qconvert.layouts.common.codes_and_scales import constant_zeros, narrow_codes, scheme_of, signed_bytes
from qconvert.layouts.common.config_section import config_fault, names_setting, setting
from qconvert.layouts.common.input_rounding import Rounding, inexpressible, stored_module
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import BY_CLASS, NO_MATCH, Targets
from qconvert.layouts.common.reader_and_writer import EXPONENTS, FLOATS, FP8, Catalog, Reader, misfit
from qconvert.layouts.common.shape_arithmetic import WORD_BITS, ceil_div, word_count
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.compressed_tensors import packed_integers
from qconvert.layouts.compressed_tensors.activations import (
    ActivationGroup,
    attention_settings,
    parse_activation_groups,
    rounding_of,
)
from qconvert.layouts.compressed_tensors.config_groups import NAME, PACKED_FORMAT, Group, format_of, parse_groups
from qconvert.schemes.formats import BY_DTYPE, E2M1, E2M3, E4M3, E8M0
from qconvert.schemes.scheme import TENSOR, Scheme
from qconvert.weights.packing import PLAIN, Packing, Part
from qconvert.weights.weight import Weight, with_input_bits

_COMPANIONS = {
    "input_scale": "input_scale",
    "input_global_scale": "input_scale_inverse",
    "input_zero_point": "other",
    "output_scale": "other",
    "output_zero_point": "other",
}
_SCALE_DTYPES = {E8M0: EXPONENTS, E4M3: ("F8_E4M3",), None: FLOATS}  # by the scheme's scale format


class CompressedTensorsReader(Reader):
    """Reads each weight as the config group that targets it describes."""

    name = NAME
    reads_only_matrices = True

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        outer = catalog.quantization
        _refuse_sparse_or_rotated(outer)
        self.config: Json = setting(outer, "quantization_config", dict, outer)  # the first releases nested it
        self.groups = parse_groups(self.config)
        self.ignore = Targets(names_setting(self.config, "ignore"))
        self.names = ModuleNames(catalog.config)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.method:
            return catalog.method in (NAME, "compressed_tensors", "sparseml")
        return "config_groups" in catalog.quantization and "quant_algo" not in catalog.quantization

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale", "weight_packed"), weight_dtypes=(*FP8, "I8"))

    def declares(self, module: str) -> bool:
        return not self.is_skipped(module) and any(group.targets.rank(module) for group in self.groups)

    def is_skipped(self, module: str) -> bool:
        return self.ignore.rank(module) > BY_CLASS

    def group_named(self, module: str) -> Group | None:
        """Returns the group that the library itself gives a linear layer of this name."""
        if not self.declares(module):
            return None
        return max(self.groups, key=lambda group: group.targets.rank(module))

    def weight(self, module: str) -> Weight:
        if len(self.groups) == 1:
            return self._weight_in_group(module, self.groups[0])
        ranks = self._ranks(module)
        best_rank = max(ranks, default=NO_MATCH)
        closest_groups = [group for group, rank in zip(self.groups, ranks, strict=True) if rank == best_rank]
        fitting = []
        errors = []
        for group in closest_groups:
            try:
                fitting.append(self._weight_in_group(module, group))
            except BrokenCheckpointError as error:
                errors.append(error)
        if best_rank != NO_MATCH:
            if not fitting:
                raise errors[0]
            return fitting[0]
        # An architecture that we do not know may have still other names: then the tensors must settle it.
        if len({weight.scheme for weight in fitting}) != 1:
            raise misfit(f"{module}.weight", "it is quantized, but no group in the config covers it")
        return fitting[0]

    def _ranks(self, module: str) -> list[int]:
        """Returns how closely each group targets a module. If none has its stored name, loaders' names for it count."""
        ranks = [group.targets.rank(module) for group in self.groups]
        if max(ranks, default=NO_MATCH) > BY_CLASS:
            return ranks
        names = self.names.of(module)
        return [max(map(group.targets.rank, names)) for group in self.groups]

    def _weight_in_group(self, module: str, group: Group) -> Weight:
        """Returns a module's weight, or raises if its tensors do not fit this group."""
        catalog = self.catalog
        name = f"{module}.weight"
        weight = with_input_bits(self._codes(name, group), group.inputs.get("num_bits"))
        scheme = weight.scheme
        assert scheme
        grid = scheme.grid(*weight.shape)
        scale = catalog.part(f"{name}_scale", _SCALE_DTYPES[scheme.scale_format], grid)
        extras = catalog.extras(f"{module}.", _COMPANIONS) + weight.extras
        zero = None
        if scheme.zero_point:
            zero = self._zero_points(weight, scheme, grid)
        elif f"{name}_zero_point" in catalog.tensors:  # older releases stored zeros for symmetric weights
            extras += (constant_zeros(catalog.tensors[f"{name}_zero_point"]),)
        global_scale = None
        if scheme.global_scale:
            global_scale = catalog.part(f"{name}_global_scale", FLOATS, (1,))
        column_groups = None
        if f"{name}_g_idx" in catalog.tensors:
            column_groups = catalog.part(f"{name}_g_idx", ("I32",), weight.shape[1:])
        return weight._replace(
            scale=scale,
            zero=zero,
            global_scale=global_scale,
            global_divides=scheme.global_scale,
            groups=column_groups,
            extras=extras,
            activations=group.activations,
        )

    def _zero_points(self, weight: Weight, scheme: Scheme, grid: tuple[int, int]) -> Part:
        """Returns an asymmetric weight's zero points, which older releases left unpacked."""
        name = f"{weight.name}_zero_point"
        stored = self.catalog.tensors.get(name)
        if stored and stored.dtype == "I32" and not weight.data.packing.whole_fields:
            shape = packed_integers.zero_point_shape(grid, scheme.element.bits)
            return self.catalog.part(name, ("I32",), shape, packed_integers.ZERO_POINT_PACKING)
        return self.catalog.part(name, ("I8",), grid, signed_bytes(scheme.element))

    def _codes(self, name: str, group: Group) -> Weight:
        """Returns the weight with its codes and its scheme, as yet with no scale."""
        catalog = self.catalog
        scheme = group.scheme
        element = scheme.element
        if element in (E2M1, E2M3):
            tensor = catalog.need(f"{name}_packed", ("U8",), rank=2)
            return narrow_codes(catalog, tensor.name, element)._replace(name=name, scheme=scheme)
        if not element.is_integer:  # the config cannot say which FP8 it is
            tensor = catalog.need(name, FP8, rank=2)
            scheme = scheme_of(BY_DTYPE[tensor.dtype], scheme.block, scheme.scale_format)
            return Weight(name, tensor.shape, Part(tensor), scheme)
        if f"{name}_packed" in catalog.tensors or group.format == PACKED_FORMAT:
            return self._packed_codes(name, scheme)
        tensor = catalog.need(name, ("I8",), rank=2)
        return Weight(name, tensor.shape, Part(tensor, signed_bytes(element)), scheme)

    def _packed_codes(self, name: str, scheme: Scheme) -> Weight:
        """Returns the weight whose integer codes are packed into 32-bit words, as yet with no scale."""
        catalog = self.catalog
        bits = scheme.element.bits
        packed = catalog.need(f"{name}_packed", ("I32",), rank=2)
        shape_tensor = catalog.part(f"{name}_shape", packed_integers.SHAPE_DTYPES, (2,)).tensor
        shape = _shape_from_words(packed, scheme)
        if shape is None:
            shape = packed_integers.parse_shape(shape_tensor, catalog.read(shape_tensor.name))
        if min(shape) < 0:
            raise misfit(shape_tensor.name, f"it holds the impossible shape {list(shape)}")
        rows, columns = shape
        words_in_row = word_count(columns, bits)
        packing = PLAIN
        # Older releases let no field straddle two words.
        if packed.shape[1] != words_in_row and packed.shape[1] == ceil_div(columns, WORD_BITS // bits):
            words_in_row = packed.shape[1]
            packing = Packing(whole_fields=True)
        codes = catalog.part(packed.name, ("I32",), (rows, words_in_row), packing)
        return Weight(name, shape, codes, scheme, extras=(packed_integers.shape_extra(shape_tensor, shape),))

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.scheme is None:
            return self._dense_input_rounding(weight)
        group = self._group_of(weight)
        return rounding_of(weight, group.inputs, group.outputs, self.config, is_mx=group.scheme.scale_format == E8M0)

    def _group_of(self, weight: Weight) -> Group:
        """Returns the group by which a quantized weight was read, or one that treats activations alike."""
        groups = [group for group in self.groups if group.describes(weight.scheme)]
        if not _treat_activations_alike(groups):
            ranks = self._ranks(stored_module(weight))
            best_rank = max(ranks)
            closest = [group for group, rank in zip(self.groups, ranks, strict=True) if rank == best_rank]
            groups = [group for group in closest if group.describes(weight.scheme)]
            if not groups or (best_rank == NO_MATCH and not _treat_activations_alike(groups)):
                raise inexpressible(weight.module, "a layer whose config group is unknown")
        return groups[0]

    @cached_property
    def _activation_groups(self) -> list[ActivationGroup]:
        return parse_activation_groups(self.config)

    def _dense_input_rounding(self, weight: Weight) -> Rounding | None:
        """Returns the rounding of an unquantized layer's inputs, by a group that quantizes no weights."""
        module = weight.module
        if not self._activation_groups or len(weight.shape) < 2 or self.is_skipped(module):
            return None
        group = max(self._activation_groups, key=lambda group: group.targets.rank(module))
        if group.targets.rank(module) == NO_MATCH:
            return None
        if len(weight.shape) > 2:
            raise inexpressible(module, "a config group that rounds the inputs of an unquantized stack or convolution")
        with_companions = weight._replace(extras=self.catalog.extras(f"{module}.", _COMPANIONS))
        return rounding_of(with_companions, group.inputs, group.outputs, self.config)

    def cache_settings(self) -> Json | str | None:
        return declared_cache(self.config)

    def attention_settings(self) -> Json | None:
        return attention_settings(self._activation_groups, self.catalog.tensors)

    def absences(self) -> Iterable[Finding]:
        cache_scheme = self.config.get("kv_cache_scheme")
        if not isinstance(cache_scheme, dict) or cache_scheme.get("dynamic"):
            return
        for scale_name in ("k_scale", "v_scale"):
            # Older releases had one scale for both, or called them the projections' output scales.
            if self.catalog.last_names.isdisjoint((scale_name, "kv_scale", "output_scale")):
                yield config_fault(
                    problem=f"it declares a static kv_cache_scheme, but there is no {scale_name}",
                    effect="vLLM rounds the cache with a scale that nobody measured",
                    mend="Calibrate, or remove it",
                )
                return

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        status = str(self.config.get("quantization_status")).lower()
        if weights and status != "compressed":
            yield config_fault(
                problem="quantization_status is not set to compressed",
                effect="transformers gives NaN logits",
                mend='Set it to "compressed"',
                severity="warning" if status == "frozen" else "error",  # older releases left it so, and vLLM takes it
            )
        yield from self._format_findings(weights)
        for weight in weights:
            yield from _scale_findings(weight)

    def _format_findings(self, weights: Sequence[Weight]) -> Iterator[Finding]:
        """Yields a finding for each way of storing weights that no group of that width has the format for."""
        one_of_each_kind = {(weight.scheme, weight.data.tensor.dtype): weight for weight in weights}
        for weight in one_of_each_kind.values():
            assert weight.format
            groups = [group for group in self.groups if group.scheme.element.bits == weight.format.bits]
            stored_format = format_of(weight)
            if not any(group.allows_format(stored_format) for group in groups):
                yield Finding(
                    FindingCode.BAD_CONFIG,
                    weight.name,
                    problem=f"it is stored as {stored_format}, but the config's format is {groups[0].format}",
                    effect="Loading fails",
                    mend=f"Set the format to {stored_format}",
                )


def _treat_activations_alike(groups: Sequence[Group]) -> bool:
    """Returns whether there are any groups, and all round inputs and outputs in the same way."""
    if not groups:
        return False
    first = groups[0]
    return all(group.inputs == first.inputs and group.outputs == first.outputs for group in groups[1:])


def _refuse_sparse_or_rotated(config: Json) -> None:
    sparsity_config = setting(config, "sparsity_config", dict, {})
    sparsity_format = setting(sparsity_config, "format", str, "dense")
    if sparsity_format != "dense":
        raise unread("The config", f"has weights that are stored as {sparsity_format}")
    if config.get("transform_config"):
        raise unread("The config", "has weights that are rotated by a transform_config")


def _shape_from_words(packed: Tensor, scheme: Scheme) -> tuple[int, int] | None:
    """Returns a packed weight's shape if its groups, which divide a row exactly, leave only one.

    That spares a read of the stored shape. A conversion checks the stored one all the same.
    """
    bits = scheme.element.bits
    height, width = scheme.block
    if height != 1 or not width or WORD_BITS % bits:
        return None
    rows, words_in_row = packed.shape
    row_bits = words_in_row * WORD_BITS
    group_bits = width * bits
    if group_bits < WORD_BITS or row_bits % group_bits:
        return None
    return rows, row_bits // bits


def _scale_findings(weight: Weight) -> Iterator[Finding]:
    """Yields a finding for scales that we can decode, but whose dtype or shape the library does not take."""
    assert weight.scheme
    assert weight.scale
    scale = weight.scale.tensor
    if scale.dtype == "F8_E8M0":
        yield Finding(
            FindingCode.MISFIT_PART,
            scale.name,
            problem="it is stored as F8_E8M0",
            effect="transformers loads it and gives garbage",
            mend="Store the same bytes as U8",
        )
    if weight.scheme.block == TENSOR or weight.transposed:
        return
    _, rows, columns = weight.geometry
    wanted_shape = weight.shape[:-2] + weight.scheme.grid(rows, columns)
    if scale.shape != wanted_shape:
        yield Finding(
            FindingCode.MISFIT_PART,
            scale.name,
            problem=f"its shape is {list(scale.shape)}",
            effect="Loading fails",
            mend=f"Reshape it to {list(wanted_shape)}",
        )
