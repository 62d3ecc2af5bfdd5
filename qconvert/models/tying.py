"""Tensors that a loaded model shares, and what the config's `tie_word_embeddings` does to them."""

from typing import NamedTuple

from qconvert.models.loaded_names import LoadedNames
from qconvert.models.model import Model
from qconvert.models.roles import LM_HEAD, Role

TIED = "tie_word_embeddings"
SCALES_OUTPUTS = "scale_decoder_outputs"
# transformers ties these whatever the config says, and parts two tensors only if the files hold both and they differ.
ALWAYS_TIED = frozenset({"t5", "mt5", "umt5", "longt5", "pop2piano", "udop", "vilt", "csm"})
# In these, the same key also has the decoder's output divided by the root of its width.
SCALED_WHEN_TIED = frozenset({"t5", "umt5", "longt5", "pop2piano", "switch_transformers"})


class Tie(NamedTuple):
    """A set of tensors that are one, by the names that they have in the files, or would have."""

    names: list[str]  # the first is stored
    separate_head: str | None = None  # declared tied, as in T5 1.1, but stored with values of its own


def scales_outputs(model: Model) -> bool:
    """Whether transformers divides the decoder's output by the root of its width."""
    return model.type in SCALED_WHEN_TIED and bool(model.config.get(SCALES_OUTPUTS, model.is_tied))


def ties_of(names: LoadedNames, class_name: str) -> list[Tie]:
    """Returns the sets of tensors that are one when the model is loaded as this class."""
    model = names.model
    if names.expected is None:
        return _usual_tie(model)
    text_config = model.config.get("text_config")
    ties_text = isinstance(text_config, dict) and text_config.get(TIED) is True
    ties = []
    for listed in names.expected.ties:
        members = _members(names, [name for name in listed if names.is_in_class(name, class_name)])
        is_one_stored = len(members) > 1 and members[1] not in model.shapes
        if not (model.is_tied or model.type in ALWAYS_TIED or (ties_text and is_one_stored)):
            continue
        head = next((name for name in members[1:] if names.common(name) in names.expected.untied), None)
        has_separate_head = model.type in ALWAYS_TIED and head in model.shapes and not scales_outputs(model)
        if has_separate_head:
            ties.append(Tie([name for name in members if name != head], head))
        elif len(members) > 1:
            ties.append(Tie(members))
    return ties


def _members(names: LoadedNames, listed: list[str]) -> list[str]:
    """Returns these parameters' names in the files: the stored, then the absent. Empty if none is stored."""
    stored = []
    for name in listed:
        stored += sorted(names.stored(name))
    if not stored:
        return []
    absent = [_new_name(names, name, stored[0]) for name in listed if not names.stored(name)]
    return list(dict.fromkeys([*stored, *filter(None, absent)]))


def _new_name(names: LoadedNames, name: str, sibling: str) -> str | None:
    """Returns what files that hold `sibling` would call an absent tensor. None if the config gives the model none."""
    settings = names.settings(names.model.config)
    for rule, _ in names.instances(name):
        is_ruled_out = any(settings.value(condition) is (not wanted) for condition, wanted in rule.when.items())
        if is_ruled_out:
            continue
        has_loaded_names = any(other.saved and other.loaded.name == sibling for other, _ in names.instances(sibling))
        new_name = rule.saved[0].name if rule.saved and not has_loaded_names else rule.loaded.name
        prefix = f"{names.model.base_prefix}."
        return new_name if prefix in sibling else new_name.removeprefix(prefix)
    return None


def _usual_tie(model: Model) -> list[Tie]:
    """Returns the tie of an architecture that we do not know: the embedding, and the head that its names suggest."""
    if not model.is_tied:
        return []
    vocabulary = model.count("vocab_size")
    embeddings = [name for name in model.embeddings if model.shapes[name][0] == vocabulary]
    candidates = (name for name in model.shapes if LM_HEAD.search(name.removesuffix(".weight")))
    heads = [name for name in candidates if model.role(name) is Role.TIED_HEAD]
    heads += [f"{module}.weight" for module in model.absent_heads]
    return [Tie([embeddings[0], heads[0]])] if embeddings and heads else []
