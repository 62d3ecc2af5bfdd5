"""What the planner knows of a method. The methods themselves are in `qconvert.methods`, which it cannot import."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MethodTraits:
    """The facts about a `--method` that change a plan, or the way in which its result is judged."""

    # The value of `--method`. It is also stored in each shard's stamp, so it can never change.
    name: str
    # It runs the model on text and chooses every code anew, even for a source that has the scheme already.
    runs_model: bool = False
    # Its run measures the layers' inputs, keys and values, so no fixed scale of those needs a `--calibration`.
    gives_input_scales: bool = False
    # It moves weights away from their source on purpose, to bring the layers' outputs closer.
    moves_weights: bool = False


ROUND_TO_NEAREST = MethodTraits("rtn")
