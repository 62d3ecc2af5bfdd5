"""The options that several verbs take: their types, and the functions that check them and turn them into values."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict, TypeVar, get_args

from qconvert import defaults
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.waivers import checked_waivers
from qconvert.errors import InputError
from qconvert.inputs.locate import Source, on_hub, path_of
from qconvert.io.json_documents import Json
from qconvert.layouts.common.reader_and_writer import Hints, ScaleAxis, ScaleOrder
from qconvert.schemes.formats import DENSE, Format

T = TypeVar("T")
MIN_TOKENS = 16
MAX_TOKENS = 1 << 22
SEED_LIMIT = 2**63
# Is called with the work that is done and the work in all: in bytes, or in tokens for `calibrate`.
Progress = Callable[[int, int], None]

_SIZE = re.compile(r"\s*(?P<number>\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*")
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


class HintOptions(TypedDict, total=False):
    """The options that say how to read scales which no config describes."""

    block_size: int | tuple[int, int] | None
    scale_axis: ScaleAxis | None
    scale_divides: bool
    unscaled: bool
    scale_order: ScaleOrder | None


class ReadOptions(HintOptions, total=False):
    """The options of every verb that reads a checkpoint."""

    revision: str | None
    device: str
    threads: int | None
    progress: Progress | None


class CompareOptions(ReadOptions, total=False):
    """The options of compare."""

    waive: str | Sequence[str]
    report: Source | Sequence[Source]


class GateOptions(CompareOptions, total=False):
    """The options of every verb that gates one checkpoint."""

    max_error: float | None
    max_block_error: float | None
    min_quantized: float | None
    max_size: int | str | None
    ray: str | None


class WriteOptions(GateOptions, total=False):
    """The options of quantize, dequantize and convert."""

    output: Source | None
    overwrite: bool
    dry_run: bool
    max_shard_size: int | str | None
    push_to_hub: str | None
    exclude: str | Sequence[str]
    include: str | Sequence[str]
    card: str | None


def one_of(flag: str, value: T, choices: Iterable[str]) -> T:
    """Returns the value of a flag, or raises if it is not among the choices."""
    names = list(choices)
    if value not in names:
        raise InputError(f"{flag} is {value!r}. Choose from {', '.join(names)}.")
    return value


def as_list(value: str | Sequence[str] | None) -> list[str]:
    """Returns the values of a repeatable option, which a Python caller may also give as one string."""
    if isinstance(value, str):
        return [value]
    return list(value or ())


def as_sources(value: Source | Sequence[Source]) -> list[Source]:
    """Returns the paths of an option that takes one path or several."""
    if isinstance(value, str | os.PathLike):
        return [value]
    return list(value)


def hints_of(options: HintOptions) -> Hints:
    """Returns the checked options that say how to read scales which no config describes."""
    block = _block_shape(options.get("block_size"))
    axis = options.get("scale_axis")
    if axis is not None:
        one_of("--scale-axis", axis, get_args(ScaleAxis))
    order = options.get("scale_order")
    if order is not None:
        one_of("--scale-order", order, get_args(ScaleOrder))
    divides = options.get("scale_divides", False)
    unscaled = options.get("unscaled", False)
    return Hints(block, axis, divides, unscaled, order)


def _block_shape(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    """Returns the rows and columns of `--block-size`. One number stands for a square."""
    if size is None:
        return None
    sides = (size, size) if isinstance(size, int) else size
    if len(sides) != 2 or min(sides) < 1:
        raise InputError(f"--block-size is {sides}. Give positive numbers, such as 128 or 1x32.")
    return sides[0], sides[1]


def device_of(options: ReadOptions) -> str:
    """Returns `--device` as it was typed, or its default."""
    return options.get("device", defaults.DEVICE)


def machine_of(options: ReadOptions) -> tuple[str, int | None]:
    """Returns the device in its plain spelling and the number of threads. Raises if either is malformed."""
    from qconvert.backends.select import checked_name

    threads = options.get("threads")
    return checked_name(device_of(options), threads), threads


def thresholds_of(options: GateOptions, max_kl: float | None = None) -> Thresholds:
    """Returns the limits that the options set, once they are checked."""
    return Thresholds(
        max_error=options.get("max_error"),
        max_block_error=options.get("max_block_error"),
        min_quantized=options.get("min_quantized"),
        max_size=size_of("--max-size", options.get("max_size")),
        max_kl=max_kl,
        waive=checked_waivers(options.get("waive") or ()),
    )


def size_of(flag: str, size: int | str | None) -> int | None:
    """Returns bytes, from a number or from text such as 5GB (powers of 1000) or 4.5GiB (powers of 1024)."""
    if size is None:
        return None
    byte_count = 0
    match = _SIZE.fullmatch(str(size).lower())
    if match:
        base = 1024 if match["binary"] else 1000
        byte_count = int(float(match["number"]) * base ** _PREFIX_POWERS[match["prefix"]])
    if not byte_count:
        raise InputError(f"{flag} is {size!r}. Give a size such as 5GB, 500MiB or 1000000.")
    return byte_count


def max_shard_size_of(options: WriteOptions) -> int | None:
    """Returns `--max-shard-size` in bytes."""
    return size_of("--max-shard-size", options.get("max_shard_size"))


def dense_format_of(flag: str, dtype: str | None) -> Format | None:
    """Returns the format that a flag such as `--dtype` names, or None if the flag was not given."""
    if not dtype:
        return None
    return DENSE[one_of(flag, dtype, DENSE)]


def targets_of(target: str | Sequence[str], tensor_parallel: int) -> list[str]:
    """Returns the engines that `--target` names. It checks `--tensor-parallel` too."""
    from qconvert.engines import ENGINES

    if tensor_parallel < 1:
        raise InputError(f"--tensor-parallel is {tensor_parallel}. Give 1 or more.")
    return [one_of("--target", name, ENGINES) for name in as_list(target)]


def check_tokens(tokens: int, seed: int) -> None:
    """Raises if `--tokens` or `--seed` is out of range."""
    if not MIN_TOKENS <= tokens <= MAX_TOKENS:
        raise InputError(f"--tokens is {tokens}. Give a number from {MIN_TOKENS} to {MAX_TOKENS:,}.")
    if not 0 <= seed < SEED_LIMIT:
        raise InputError(f"--seed is {seed}. Give a whole number from 0 to 2^63 − 1.")


def reports_of(options: CompareOptions) -> list[Path]:
    """Returns the files that `--report` names."""
    return [path_of(path) for path in as_sources(options.get("report") or ())]


def file_name(path: Source | None) -> str | None:
    """Returns the last name of a path, since a record names no local folder."""
    return None if path is None else path_of(path).name


def adapter_name(adapter: Source | None) -> str | None:
    """Returns an adapter's Hub id or the last name of its folder, since a record names no local folder."""
    if adapter is None:
        return None
    if on_hub(adapter):
        return str(adapter)
    path = path_of(adapter).resolve()
    return path.parent.name if path.is_file() else path.name


def hint_settings(options: HintOptions) -> Json:
    """Returns those of the `HintOptions` that were given, as a record states them."""
    given: Json = dict(options)
    block = options.get("block_size")
    if isinstance(block, tuple | list):
        given["block_size"] = "x".join(map(str, block))
    return {name: given[name] for name in HintOptions.__annotations__ if given.get(name)}


def progress_counter(progress: Progress | None, total: int, done: int = 0) -> Callable[[int], None] | None:
    """Reports the start of some work, and returns a function that takes each further amount that is done.

    Returns None if the caller wants no progress.
    """
    if progress is None:
        return None
    progress(done, total)

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        progress(done, total)

    return advance
