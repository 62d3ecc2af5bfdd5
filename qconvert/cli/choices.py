"""The values that flags may take. Each list comes from its registry, which is imported only once it is needed."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import get_args

import click

# A list of choices that is shorter than this is shown beside its flag.
_SHORT_LIST_CHARACTERS = 30


class LazyChoice(click.Choice[str]):
    """A choice among the names that a function returns. It is called when the flag is given, or help is shown."""

    def __init__(self, load_names: Callable[[], Iterable[str]]) -> None:
        self._load_names = load_names
        self.case_sensitive = True

    @cached_property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._load_names())

    @property
    def is_short(self) -> bool:
        """Whether the list fits beside its flag in a narrow terminal. If not, it goes into the flag's help text."""
        return len("|".join(self.choices)) < _SHORT_LIST_CHARACTERS

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self.choices)}]" if self.is_short else "NAME"


def completing(names: Iterable[str]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Returns shell completion for a flag whose value the library checks, with a fuller message than click's."""

    def complete(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
        return [name for name in names if name.startswith(typed)]

    return complete


def activations() -> Iterable[str]:
    from qconvert.weights.weight import Activations

    return get_args(Activations)


def dense_dtypes() -> Iterable[str]:
    from qconvert.schemes.formats import DENSE

    return DENSE


def engines() -> Iterable[str]:
    from qconvert.engines.registry import ENGINES

    return ENGINES


def runnable_engines() -> Iterable[str]:
    from qconvert.engines.registry import RUNNABLE

    return RUNNABLE


def kv_cache_formats() -> Iterable[str]:
    from qconvert.plan.request import KvCache

    return get_args(KvCache)


def layouts() -> Iterable[str]:
    from qconvert.layouts.registry import DENSE, WRITERS

    return [*WRITERS, DENSE]


def transforms() -> Iterable[str]:
    from qconvert.methods.transforms import TRANSFORMS

    return TRANSFORMS


def methods() -> Iterable[str]:
    from qconvert.methods import METHODS

    return METHODS


def scale_axes() -> Iterable[str]:
    from qconvert.layouts.common.reader_and_writer import ScaleAxis

    return get_args(ScaleAxis)


def scale_orders() -> Iterable[str]:
    from qconvert.layouts.common.reader_and_writer import ScaleOrder

    return get_args(ScaleOrder)


def scale_rules() -> Iterable[str]:
    from qconvert.schemes.scaling import RULES

    return RULES
