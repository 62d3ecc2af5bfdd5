"""A longer context that an adapter was trained for. Only a model config that was saved beside it tells of that."""

from qconvert.io.json_documents import Json
from qconvert.plan.steps.adapter.draft import Draft, sections_of

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_LENGTH = "max_position_embeddings"


def fit_positions(draft: Draft) -> None:
    """Takes over the rotary settings of the trained model's config, where they differ from the base's."""
    trained = draft.adapter.model_config
    if trained.get("model_type") != draft.model.type:
        return
    for section, own in zip(draft.sections, sections_of(trained), strict=False):
        before, after = _rotary_settings(section), _rotary_settings(own)
        if all(before[key] == after[key] for key in before.keys() & after.keys()):
            continue
        for key in _ROPE_KEYS:
            section.pop(key, None)
        section |= {key: own[key] for key in (*_ROPE_KEYS, _LENGTH) if key in own}
        draft.notes.append("The rotary settings are those of the config beside the adapter, and not the base's.")


def _rotary_settings(section: Json) -> Json:
    """The stated ones, spelled alike for transformers 4 and 5."""
    if section.keys().isdisjoint(_ROPE_KEYS):
        return {}
    stated = section.get("rope_parameters") or section.get("rope_scaling")
    rope = stated if isinstance(stated, dict) else {}
    if any(isinstance(value, dict) for value in rope.values()):  # one for each kind of layer
        return {kind: value for kind, value in rope.items() if isinstance(value, dict)}
    settings = {
        "factor": rope.get("factor") or 1,
        "theta": rope.get("rope_theta", section.get("rope_theta")),
    }
    return {key: value for key, value in settings.items() if value is not None}
