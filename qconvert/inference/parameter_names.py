"""From a tensor's name in a checkpoint to the name of the parameter that transformers loads it into."""

from collections.abc import Callable
from typing import Any


def parameter_namer(model: Any) -> Callable[[str], str]:
    """Returns a function that renames by transformers' own rules. A name that matches no parameter stays as it is."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    parameters = model.state_dict()

    def parameter_name(stored_name: str) -> str:
        renamed: str = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, parameters)[0]
        return renamed if renamed in parameters else stored_name

    return parameter_name
