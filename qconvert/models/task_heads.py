"""The heads of transformers' classes for tasks such as classification. `make tables` writes the table."""

from pathlib import Path
from typing import NamedTuple

from qconvert.models.layer_table import rows_of

TABLE = Path(__file__).with_name("data") / "task_heads.tsv"
LABELLED = "*"  # follows the name of a tensor that has a row for each label


class TaskHead(NamedTuple):
    """What one class, such as a classifier, adds to its base model."""

    class_name: str
    tensors: list[str]  # those that the class needs beside its base model's layers
    labelled: list[str]  # those of them that have a row for each label


def task_heads(model_type: str) -> list[TaskHead]:
    """Returns the head of each of an architecture's classes for a task."""
    heads = []
    for entry in filter(None, rows_of(TABLE).get(model_type, "").split("\t")):
        class_name, *marked = entry.split()
        tensors = [name.removesuffix(LABELLED) for name in marked]
        labelled = [name.removesuffix(LABELLED) for name in marked if name.endswith(LABELLED)]
        heads.append(TaskHead(class_name, tensors, labelled))
    return heads
