"""Writes task_heads.tsv: the head that each of transformers' classes for a task puts on its base model.

python -m tools.tables.task_heads
"""

import warnings
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from qconvert.models.task_heads import LABELLED, TABLE
from tools.tiny_models import tiny_config

LABELS = 977  # no other axis has this size
TASKS = (
    auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING_NAMES,
)


def built(model_type, class_name):
    """From the default config if that builds, or else from a small one. Some heads insist on two labels."""
    attempts = (
        lambda: transformers.CONFIG_MAPPING[model_type](num_labels=LABELS),
        lambda: tiny_config(model_type, num_labels=LABELS),
        lambda: tiny_config(model_type),
    )
    for make_config in attempts:
        with suppress(TypeError, ValueError, KeyError), torch.device("meta"):
            return getattr(transformers, class_name)(make_config())
    raise ValueError("no config builds it")


def head_of(model_type, class_name):
    """The parameters outside the base model, and its pooler's, since a language model's files often lack one."""
    model = built(model_type, class_name)
    bodies = [name for name, child in model.named_children() if isinstance(child, transformers.PreTrainedModel)]
    if not bodies:
        raise ValueError("it has no base model")
    for name, parameter in model.named_parameters():
        top, _, inner = name.partition(".")
        if top not in bodies or inner.startswith("pooler."):
            yield name + LABELLED if parameter.shape[:1] == (LABELS,) else name


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    rows = {}
    for task in TASKS:
        for model_type, names in task.items():
            class_name = names if isinstance(names, str) else names[0]
            try:
                head = " ".join(head_of(model_type, class_name))
            except Exception as error:  # it needs another library, or its default config does not build
                print(f"{class_name} is left out: {error!s:.80}")
                continue
            rows.setdefault(model_type, []).append(f"{class_name} {head}")
    lines = [f"# transformers {transformers.__version__}; written by tools/tables/task_heads.py"]
    lines += ["\t".join((model_type, *classes)) for model_type, classes in sorted(rows.items())]
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
