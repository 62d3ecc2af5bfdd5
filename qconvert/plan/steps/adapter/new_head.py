"""An adapter for another task than its base's, such as a classifier or a reward model."""

from qconvert.inputs.adapter_folder import CONFIG, MODEL_CONFIG
from qconvert.models.task_heads import TaskHead, task_heads
from qconvert.plan.steps.adapter.draft import Draft
from qconvert.plan.steps.adapter.lora_config import Contents

_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def fit_head(draft: Draft, contents: Contents) -> None:
    """Gives the draft the class that was trained, with its head and labels and without the head of any other."""
    heads = task_heads(draft.model.type)
    head = _trained_head(draft, heads)
    if head is None:
        return
    saved = {draft.names.common(name): tensor for name, tensor in (contents.originals | contents.copies).items()}
    for name in head.tensors:
        stored = draft.lookup(name)
        if stored is None and draft.names.common(name) not in saved:
            raise draft.misfit(
                f"{head.class_name} needs {name}, which neither of them holds, so it was random in training",
                f"Save the trained model whole, or train with that module in modules_to_save, or correct the task_type "
                f"in {CONFIG}",
            )
        draft.head.add(stored or name)
    if head.class_name != draft.class_name:
        _drop_other_heads(draft, head, heads)
        draft.class_name = head.class_name
        draft.config["architectures"] = [head.class_name]
        draft.notes.append(f"The adapter was trained as {head.class_name}, so the output is one.")
    for name in head.labelled[:1]:
        if (tensor := saved.get(draft.names.common(name))) and tensor.shape:
            _fit_labels(draft, tensor.shape[0])


def _trained_head(draft: Draft, heads: list[TaskHead]) -> TaskHead | None:
    config = draft.adapter.config
    mapping = config.get("auto_mapping")
    named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    suffix = _TASK_CLASSES.get(str(config.get("task_type")))
    candidates = [head for head in heads if head.class_name == named]
    candidates += [head for head in heads if suffix and suffix in head.class_name]
    candidates += [head for head in heads if head.class_name == draft.class_name]
    return next(iter(candidates), None)


def _drop_other_heads(draft: Draft, head: TaskHead, heads: list[TaskHead]) -> None:
    names = draft.names
    for name in draft.model.shapes:
        if not names.is_in_class(name, head.class_name) and not names.is_in_class(name, ""):
            draft.dropped.add(name)
    for other in heads:
        for name in other.tensors:
            draft.dropped |= names.stored(name)
    draft.dropped -= draft.head


def _fit_labels(draft: Draft, count: int) -> None:
    """PEFT saves no names for the labels. They come from a config beside the adapter, or else are transformers' own."""
    trained = draft.adapter.model_config
    is_same_task = draft.class_name == draft.model.class_name
    labels = {str(number): f"LABEL_{number}" for number in range(count)}
    described = {}
    for config in (trained, draft.source.checkpoint.config if is_same_task else {}):
        if isinstance(config.get("id2label"), dict) and config["id2label"].keys() == labels.keys():
            described = config
            break
    labels = described.get("id2label", labels)
    for key in ("num_labels", "_num_labels", "problem_type"):
        draft.config.pop(key, None)
    draft.config["id2label"] = labels
    draft.config["label2id"] = {str(label): int(number) for number, label in labels.items()}
    if "problem_type" in described:
        draft.config["problem_type"] = described["problem_type"]
    if not described:
        draft.notes.append(f"No {MODEL_CONFIG} beside the adapter names its {count:,} labels, so they are numbered.")
