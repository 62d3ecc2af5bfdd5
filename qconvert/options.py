"""The options that several verbs take: their types, and what each is checked and turned into."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict, TypeVar, get_args

from qconvert.checks.thresholds import Thresholds
from qconvert.checks.waivers import checked_waivers
from qconvert.errors import InputError
from qconvert.inputs.locate import Source, on_hub, path_of
from qconvert.io.json_documents import Json
from qconvert.layouts.common.interfaces import Hints, ScaleAxis, ScaleOrder

T = TypeVar("T")
MIN_TOKENS, MAX_TOKENS = 16, 1 << 22
Progress = Callable[[int, int], None]  # bytes done, bytes in all
_HINT_OPTIONS = ("block_size", "scale_axis", "scale_divides", "unscaled", "scale_order")


class ReadOptions(TypedDict, total=False):
    """For every verb that reads a checkpoint."""

    revision: str | None
    block_size: int | tuple[int, int] | None
    scale_axis: ScaleAxis | None
    scale_divides: bool
    unscaled: bool
    scale_order: ScaleOrder | None
    device: str
    threads: int | None
    progress: Progress | None


class CompareOptions(ReadOptions, total=False):
    """For compare."""

    waive: str | Sequence[str]
    report: Source | Sequence[Source]


class GateOptions(CompareOptions, total=False):
    """For every verb that gates one checkpoint."""

    max_error: float | None
    max_block_error: float | None
    min_quantized: float | None
    max_size: int | str | None
    ray: str | None


class WriteOptions(GateOptions, total=False):
    """For quantize, dequantize and convert."""

    output: Source | None
    overwrite: bool
    dry_run: bool
    max_shard_size: int | str | None
    push_to_hub: str | None
    exclude: str | Sequence[str]
    include: str | Sequence[str]
    card: str | None


def hints_of(options: ReadOptions) -> Hints:
    block = options.get("block_size")
    block = (block, block) if isinstance(block, int) else block
    if block is not None and (len(block) != 2 or min(block) < 1):
        raise InputError(f"--block-size is {block}. Give positive numbers, such as 128 or 1x32.")
    axis = options.get("scale_axis")
    if axis is not None:
        one_of("--scale-axis", axis, get_args(ScaleAxis))
    order = options.get("scale_order")
    if order is not None:
        one_of("--scale-order", order, get_args(ScaleOrder))
    divides, unscaled = options.get("scale_divides", False), options.get("unscaled", False)
    return Hints(block and (block[0], block[1]), axis, divides, unscaled, order)


def machine_of(options: ReadOptions) -> tuple[str, int | None]:
    """The device and the threads, once they are known to be well formed."""
    from qconvert.backends.select import checked_name

    return checked_name(options.get("device", "auto"), options.get("threads")), options.get("threads")


def thresholds_of(options: GateOptions, max_kl: float | None = None) -> Thresholds:
    size = size_of("--max-size", options.get("max_size"))
    limits = options.get("max_error"), options.get("max_block_error"), options.get("min_quantized"), size, max_kl
    return Thresholds(*limits, checked_waivers(options.get("waive") or ()))


def size_of(flag: str, size: int | str | None) -> int | None:
    """Bytes, from a number or from text such as 5GB (powers of 1000) or 4.5GiB (powers of 1024)."""
    if size is None:
        return None
    found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    count = found and int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))
    if not count:
        raise InputError(f"{flag} is {size!r}. Give a size such as 5GB, 500MiB or 1000000.")
    return count


def one_of(flag: str, value: T, choices: Iterable[str]) -> T:
    if value not in (choices := list(choices)):
        raise InputError(f"{flag} is {value!r}. Choose from {', '.join(choices)}.")
    return value


def targets_of(target: str | Sequence[str], tensor_parallel: int) -> list[str]:
    from qconvert.engines import ENGINES

    if tensor_parallel < 1:
        raise InputError(f"--tensor-parallel is {tensor_parallel}. Give 1 or more.")
    return [one_of("--target", name, ENGINES) for name in ([target] if isinstance(target, str) else target)]


def check_tokens(tokens: int, seed: int) -> None:
    if not MIN_TOKENS <= tokens <= MAX_TOKENS:
        raise InputError(f"--tokens is {tokens}. Give a number from {MIN_TOKENS} to {MAX_TOKENS:,}.")
    if not 0 <= seed < 2**63:
        raise InputError(f"--seed is {seed}. Give a whole number from 0 to 2^63 − 1.")


def reports_of(options: CompareOptions) -> list[Path]:
    report = options.get("report") or ()
    return [path_of(path) for path in ([report] if isinstance(report, str | os.PathLike) else report)]


def globs_of(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def file_name(path: Source | None) -> str | None:
    """For a record, which names no local folder."""
    return None if path is None else path_of(path).name


def hint_settings(options: ReadOptions) -> Json:
    """For a record: the options that were given to say how bare scales are read."""
    settings: Json = dict(options)
    if isinstance(block := options.get("block_size"), tuple | list):
        settings["block_size"] = "x".join(map(str, block))
    return {name: settings[name] for name in _HINT_OPTIONS if settings.get(name)}


def adapter_name(adapter: Source | None) -> str | None:
    """For a record, which names no local folder."""
    if adapter is None or on_hub(adapter):
        return None if adapter is None else str(adapter)
    return (path.parent if (path := path_of(adapter).resolve()).is_file() else path).name


def advancing(progress: Progress | None, total: int, done: int = 0) -> Callable[[int], None] | None:
    if progress is None:
        return None
    progress(done, total)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    return advance
