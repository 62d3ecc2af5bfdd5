"""From a tensor's name in a checkpoint to the names of the parameters that transformers loads it into."""

from collections.abc import Callable
from typing import Any


def parameter_namer(model: Any) -> Callable[[str], list[str]]:
    """Returns a function that renames by transformers' own rules.

    It gives several names for a tensor that is split as it loads, and none for one that the model has no place for.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    targets_by_pattern: dict[str, Any] = {}
    for converter in converters:
        targets_by_pattern |= dict.fromkeys(converter.source_patterns, converter.target_patterns)
    parameters = model.state_dict()

    def parameter_names(stored_name: str) -> list[str]:
        renamed, pattern = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, parameters)
        if renamed not in parameters:
            return [stored_name] if stored_name in parameters else []
        if pattern is None:
            return [renamed]
        first_target, *other_targets = targets_by_pattern[pattern]
        return [renamed, *(renamed.replace(first_target, target) for target in other_targets)]

    return parameter_names
