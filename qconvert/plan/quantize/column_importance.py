"""Which of a weight's columns matter most, for the scale search: from a calibration, or else from the model's norms."""

from collections.abc import Mapping, Sequence

from qconvert.inputs.calibration_file import Calibration
from qconvert.models.model import Model
from qconvert.models.roles import BY_DEFAULT, Role
from qconvert.models.wiring import Wiring, final_norm, wiring
from qconvert.plan.operations import Importance, Operation, Quantize
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import DENSE
from qconvert.weights.weight import View, Weight, geometry_of, weights_in


def importance_of(
    operations: Sequence[Operation], source: StoredModel, calibration: Calibration | None
) -> list[Importance | None]:
    """Returns each operation's importance: what was measured, or else what the checkpoint tells.

    It is None where neither does, and for an operation that chooses no scales.
    """
    views = {op.target.module: op.source for op in operations}
    squares = calibration.squares if calibration else {}

    def importance(op: Operation) -> Importance | None:
        if not isinstance(op, Quantize):
            return None
        measured = squares.get(op.target.module)
        return Importance(measured) if measured else _inferred(op, source, views)

    return [importance(op) for op in operations]


def _inferred(op: Quantize, source: StoredModel, views: Mapping[str, View]) -> Importance | None:
    """Returns what the norm and the layers before this one tell of its columns. `views` has each module's source."""
    model = source.model
    role = model.role(weights_in(op.source)[0].name)
    _, _, columns = geometry_of(op.source)
    gives_logits = (role is Role.EMBEDDING and model.is_tied) or (role is Role.HEAD and op.is_affine)
    if gives_logits and op.target.parameters:
        return _from_final_norm(source, columns)
    inputs = wiring(model, op.target.module)
    # A tower's or a draft layer's blocks may have the language model's names and other norms.
    if inputs is None or role not in BY_DEFAULT:
        return None
    gain = _plain_vector(source, inputs.norm)
    if gain is None or not gain.parameters:
        return None
    if inputs.feeders:
        return _from_feeders(model, inputs, gain, columns, views)
    return Importance(gain=gain, gain_offset=inputs.gain_offset) if gain.shape == (columns,) else None


def _plain_vector(source: StoredModel, name: str) -> Weight | None:
    """Returns the source's weight of this name, if it is a vector of ordinary floats."""
    weight = source.reading.weights.get(name)
    if weight is None or weight.scheme or weight.format not in DENSE.values() or len(weight.shape) != 1:
        return None
    return weight


def _from_final_norm(source: StoredModel, columns: int) -> Importance:
    norm, gain_offset = final_norm(source.model)
    gain = _plain_vector(source, norm)
    if gain and gain.shape != (columns,):
        gain = None
    return Importance(gain=gain, gain_offset=gain_offset, own_columns=True)


def _from_feeders(
    model: Model, inputs: Wiring, gain: Weight, columns: int, views: Mapping[str, View]
) -> Importance | None:
    """Returns the importance of a layer whose inputs are other layers' outputs, if their shapes fit together."""
    if not all(module in views for module in inputs.feeders):
        return None
    feeders = tuple(views[module] for module in inputs.feeders)
    _, rows, _ = geometry_of(feeders[0])
    if not (rows and columns) or any(geometry_of(feeder) != (1, rows, gain.shape[0]) for feeder in feeders):
        return None
    head_size = 0
    if rows != columns:
        head_size = _grouped_head_size(model, rows, columns)
        if not (head_size and inputs.feeders[0].endswith(".v_proj")):
            return None
    return Importance(None, gain, inputs.gain_offset, feeders, head_size)


def _grouped_head_size(model: Model, value_rows: int, columns: int) -> int:
    """Returns the size of a head if these sizes are those of grouped-query attention, and otherwise 0.

    There each value head serves several query heads in a row.
    """
    heads = model.count("num_attention_heads")
    value_heads = model.count("num_key_value_heads")
    if not heads or not value_heads or heads % value_heads:
        return 0
    head_size = columns // heads
    fits = value_rows == head_size * value_heads and columns == head_size * heads
    return head_size if fits else 0
