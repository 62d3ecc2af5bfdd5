"""Tied tensors under an adapter. They stay tied if it changes them alike, and are otherwise stored apart."""

from collections.abc import Hashable

from qconvert.inputs.adapter_folder import Adapter
from qconvert.io.header import Tensor
from qconvert.models.tying import ALWAYS_TIED, SCALES_OUTPUTS, TIED, Tie, scales_outputs
from qconvert.plan.steps.adapter.draft import Draft, Edit
from qconvert.weights.adapter_terms import Gain, LowRank, TokenRows

_UNSIGNED = {1: "B", 2: "H", 4: "I", 8: "Q"}  # `memoryview`'s formats, by their size


def settle_ties(draft: Draft) -> None:
    for tie in draft.ties:
        _share(draft, tie)
    parted = [tie for tie in draft.ties if _unlike_first(draft, tie)]
    for tie in parted:
        names = ", ".join(_unlike_first(draft, tie))
        draft.notes.append(f"The adapter trained {names} apart from {tie.names[0]}, so they are no longer tied.")
    needed = set[str]()
    if parted:
        for tie in draft.ties:
            needed.update(_stored_apart(draft, tie))
        _untie_config(draft)
    for tie in draft.ties:
        for name in tie.names:
            if name in needed and name not in draft.model.shapes:
                draft.edits[name].tied_to = tie.names[0]
            elif name not in draft.model.shapes or draft.edits[name] == Edit():
                del draft.edits[name]


def _stored_apart(draft: Draft, tie: Tie) -> list[str]:
    """The tensors that the files must hold once the config unties them. One key parts every tie."""
    if draft.model.type not in ALWAYS_TIED:
        return tie.names
    return _unlike_first(draft, tie) + _heads(tie)


def _heads(tie: Tie) -> list[str]:
    return [name for name in tie.names if name.endswith("lm_head.weight")]


def _share(draft: Draft, tie: Tie) -> None:
    """What PEFT saves under one name holds for all that share the tensor: its values, and its trainable tokens."""
    edits = [draft.edits[name] for name in tie.names]
    original = next((edit.shared for edit in edits if edit.shared), None)
    for edit in edits:
        edit.whole = edit.whole or original
    tokens = [term for term in edits[0].terms if isinstance(term, TokenRows)]
    followers = edits[1:]
    if tokens and tie.separate_head:
        followers.append(draft.edits[tie.separate_head])
    for edit in followers:
        if not any(isinstance(term, TokenRows) for term in edit.terms):
            edit.terms[:0] = tokens


def _unlike_first(draft: Draft, tie: Tie) -> list[str]:
    first = draft.edits[tie.names[0]]
    return [name for name in tie.names[1:] if not _are_alike(draft.adapter, first, draft.edits[name])]


def _are_alike(adapter: Adapter, first: Edit, second: Edit) -> bool:
    def content(value: Hashable) -> Hashable:
        return adapter.tensor_digests[value.name] if isinstance(value, Tensor) else value

    if content(first.whole) != content(second.whole) or len(first.terms) != len(second.terms):
        return False
    for one, other in zip(first.terms, second.terms, strict=True):
        is_equal = type(one) is type(other) and list(map(content, one)) == list(map(content, other))
        if not is_equal and not (
            isinstance(one, LowRank) and isinstance(other, LowRank) and _mirror(adapter, one, other)
        ):
            return False
    return True


def _mirror(adapter: Adapter, one: LowRank, other: LowRank) -> bool:
    """Whether a head's factors are an embedding's transposed, as `ensure_weight_tying` keeps them."""
    if one.magnitude or other.magnitude or one.scale != other.scale or one.turned == other.turned:
        return False
    return _is_transpose(adapter, one.a, other.b) and _is_transpose(adapter, other.a, one.b)


def _is_transpose(adapter: Adapter, wide: Tensor, tall: Tensor) -> bool:
    if len(wide.shape) != 2 or wide.shape != tall.shape[::-1] or wide.dtype != tall.dtype or not wide.nbytes:
        return False
    rank, length = wide.shape
    code = _UNSIGNED[wide.nbytes // (rank * length)]
    rows, columns = (memoryview(adapter.content(each.name)).cast(code) for each in (wide, tall))  # type: ignore[call-overload]
    return all(rows[row * length : (row + 1) * length] == columns[row::rank] for row in range(rank))


def _untie_config(draft: Draft) -> None:
    model = draft.model
    if model.type in ("udop", "vilt"):  # transformers ignores their key, and earlier versions rescale by it
        return
    if scales_outputs(model):
        # An untied T5 does not scale its decoder's output, so its head takes the factor over.
        for tie in draft.ties:
            for head in _heads(tie):
                width = model.shapes[tie.names[0]][1]
                draft.edits[head].terms.append(Gain(width**-0.5))
        if SCALES_OUTPUTS in draft.config:
            draft.config[SCALES_OUTPUTS] = False
    for section in draft.sections:
        section[TIED] = False
        if "tie_embedding" in section:  # LFM2's older key, which outranks the usual one
            section["tie_embedding"] = False
