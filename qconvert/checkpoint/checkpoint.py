"""Finding a checkpoint's shards and config, and checking them against each other, from headers alone."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

from qconvert.checkpoint import limits
from qconvert.checkpoint.documents import Json, broken_file, parse_object
from qconvert.checkpoint.header import Shard, Tensor, read_header
from qconvert.checkpoint.origin import Origin
from qconvert.checkpoint.store import Extent
from qconvert.errors import BrokenCheckpointError, Finding, InputError

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SHARD_NUMBER = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=(?:\.\w+)?\.safetensors$)")
STEMS = ("model", "diffusion_pytorch_model")  # what loaders look for first
WEIGHT_SUFFIXES = (
    SUFFIX,
    ".bin",
    ".pth",
    ".pt",
    ".ckpt",
    ".gguf",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".onnx_data",
    ".tflite",
)
DENOISERS = ("transformer/", "unet/")  # the part of a diffusers pipeline that is converted


@dataclass(frozen=True)
class Checkpoint:
    origin: Origin
    is_file: bool
    root: str  # the subfolder that holds the weights and their config: "" or "name/"
    shards: Sequence[Shard]
    index_file: str | None
    config_file: str | None
    config: Json
    findings: Sequence[Finding]  # warnings

    @property
    def label(self) -> str:
        return self.origin.label(self.shards[0].file if self.is_file else "")

    @cached_property
    def shard_of(self) -> Mapping[str, Shard]:
        return {name: shard for shard in self.shards for name in shard.tensors}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {name: tensor for shard in self.shards for name, tensor in shard.tensors.items()}

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)

    def extent(self, name: str) -> Extent:
        shard = self.shard_of[name]
        return Extent(name, shard.file, shard.offsets[name], shard.tensors[name].nbytes)

    def read(self, name: str) -> bytes:
        """A whole tensor of the small kind that describes others."""
        _, file, offset, size = self.extent(name)
        if size > limits.CONFIG_BYTES:
            raise InputError(f"{name} has {size:,} bytes, past the limit of {limits.CONFIG_BYTES:,} for a descriptor.")
        return self.origin.read(file, offset, size)

    def document(self, file: str) -> Json | None:
        """A JSON file beside the config. A file that stands alone has none."""
        return None if self.is_file and self.config_file is None else read_document(self.origin, self.root + file)


def read_document(origin: Origin, file: str, is_index: bool = False) -> Json | None:
    size, limit = origin.size(file), limits.INDEX_BYTES if is_index else limits.CONFIG_BYTES
    if size is None:
        return None
    if size > limit:
        raise InputError(f"{origin.label(file)} has {size:,} bytes, past the limit of {limit:,}.")
    return parse_object(origin.read(file, 0, size), origin.label(file))


def has_loader_name(file: str) -> bool:
    return SHARD_NUMBER.sub("", file).removesuffix(SUFFIX) in (*STEMS, "consolidated")


def _series(file: str) -> str:
    return SHARD_NUMBER.sub(r"-of-\2", file)


def open_file(origin: Origin, file: str) -> Checkpoint:
    """One file. A config beside it counts only if the file has a name under which a loader would pair the two."""
    config_file, config = _config(origin, "", file) if has_loader_name(file) else (None, {})
    return Checkpoint(origin, True, "", [_shard(origin, file)], None, config_file, config, [])


def open_folder(origin: Origin, index_file: str | None = None) -> Checkpoint:
    root = ""
    if index_file is None and origin.size("model_index.json") is not None:
        root = next((part for part in DENOISERS if origin.size(f"{part}config.json") is not None), "")
    present = [file for file in origin.files if file.startswith(root) and "/" not in file[len(root) :]]
    present = [file for file in present if not posixpath.basename(file).startswith(".")]
    candidates = [file for file in present if file.endswith(SUFFIX)]
    index_file = index_file or _find_index(origin, root, present)
    listed = _read_index(origin, root, index_file) if index_file else None
    files = sorted(set(listed.values())) if listed else _unindexed(origin, root, candidates)
    # A shard of the same numbered series belongs to the model, even if the index names none of its tensors.
    series = set(map(_series, files))
    files = sorted({*files, *(file for file in candidates if _series(file) in series)})
    # Remote headers are worth fetching side by side; parsing local ones in threads would only be slower.
    with ThreadPoolExecutor(1 if origin.is_local else 8) as pool:
        shards = list(pool.map(partial(_shard, origin), files))
    findings = [*_cross_check(origin, shards, listed, index_file)]
    for file in sorted(set(candidates) - set(files)):
        problem = "it is not one of the model's shards, and is left out"
        findings.append(
            Finding("stray-file", file, problem, "Some loaders read every file", "Remove it if it is stale", "warning")
        )
    for file in origin.dangling:
        if not file.endswith(WEIGHT_SUFFIXES):
            raise broken_file(origin.label(file), "it is a link to a file that is not there")
    config_file, config = _config(origin, root, files[0])
    return Checkpoint(origin, False, root, shards, index_file, config_file, config, findings)


def _config(origin: Origin, root: str, shard: str) -> tuple[str | None, Json]:
    names = ("params.json", "config.json") if shard.startswith("consolidated") else ("config.json", "params.json")
    for name in names:
        if (config := read_document(origin, root + name)) is not None:
            return root + name, config
    return None, {}


def _shard(origin: Origin, file: str) -> Shard:
    size = origin.size(file)
    if size is None:
        raise _missing(origin, file)
    return read_header(file, origin.label(file), size, partial(origin.read, file))


def _missing(origin: Origin, file: str) -> BrokenCheckpointError:
    return BrokenCheckpointError(
        Finding("missing-file", origin.label(file), "this shard is missing", "Loading fails", "Download it again")
    )


def _find_index(origin: Origin, root: str, present: list[str]) -> str | None:
    indexes = [file for file in present if file.endswith(INDEX_SUFFIX)]
    for stem in STEMS:
        if root + stem + INDEX_SUFFIX in indexes:
            return root + stem + INDEX_SUFFIX
        if root + stem + SUFFIX in present:
            return None
    if len(indexes) > 1:
        raise InputError(f"{origin.label(root)} has several indexes: {', '.join(indexes)}. Name the one to use.")
    return indexes[0] if indexes else None


def _read_index(origin: Origin, root: str, file: str) -> dict[str, str]:
    label = origin.label(file)
    listed = (read_document(origin, file, is_index=True) or {}).get("weight_map")
    if not isinstance(listed, dict) or not listed or not all(isinstance(shard, str) for shard in listed.values()):
        problem = "an index needs a weight_map from tensor names to file names"
        raise broken_file(label, problem, "Name the model's folder if this is no index, or else download it again")
    if len(listed) > limits.TENSORS:
        raise InputError(f"{label} lists {len(listed):,} tensors, past the limit of {limits.TENSORS:,}.")
    resolved = {}
    for entry in set(listed.values()):
        path = posixpath.normpath(entry)
        escapes = path.startswith(("/", "../")) or path == ".." or not entry.isprintable()
        if escapes or (origin.size(root + path) is not None and origin.leads_outside(root + path)):
            raise InputError(f"{label}: the entry {entry!r} leads outside the folder. Put the shard itself in it.")
        resolved[entry] = root + path
    return {name: resolved[entry] for name, entry in listed.items()}


def _unindexed(origin: Origin, root: str, candidates: list[str]) -> list[str]:
    if not candidates:
        raise InputError(f"{origin.label(root)} holds no .safetensors file. Name a model folder, a file or a Hub id.")
    for stem in STEMS:
        if root + stem + SUFFIX in candidates:
            return [root + stem + SUFFIX]
    for file in candidates:
        if numbered := SHARD_NUMBER.search(file):
            series = []
            for number in range(int(numbered[1]) > 0, int(numbered[2]) + 1):
                series.append(SHARD_NUMBER.sub(f"-{number:0{len(numbered[1])}}-of-{numbered[2]}", file))
                if series[-1] not in candidates:
                    raise _missing(origin, series[-1])
            return series or [file]
    return sorted(candidates)


def _cross_check(
    origin: Origin, shards: list[Shard], listed: dict[str, str] | None, index: str | None
) -> Iterator[Finding]:
    if sum(len(shard.tensors) for shard in shards) > limits.TENSORS:
        raise InputError(f"{origin.label('')} holds more than the limit of {limits.TENSORS:,} tensors.")
    held: dict[str, str] = {}
    for shard in shards:
        for name in shard.tensors:
            if held.setdefault(name, shard.file) != shard.file:
                problem = f"it is in both {held[name]} and {shard.file}"
                effect, mend = "A loader takes either one", "Remove the stale file, or name the file to use"
                raise BrokenCheckpointError(Finding("duplicate-tensor", name, problem, effect, mend))
    if listed is None:
        if len(shards) > 1:
            problem = f"{len(shards)} shards have no index, and are read as one model"
            yield Finding(
                "no-index", origin.label(""), problem, "transformers does not find them", "Add the index", "warning"
            )
        return
    mend = "Regenerate the index, or download the checkpoint again"
    for name, file in listed.items():
        if held.get(name) != file:
            problem = f"{index} puts it in {file}, which does not hold it"
            raise BrokenCheckpointError(Finding("index-mismatch", name, problem, "It is missing at load", mend))
    for name, file in held.items():
        if name not in listed:
            problem = f"it is in {file} but not in {index}, and is kept"
            yield Finding("unindexed-tensor", name, problem, "A loader may miss it", "Add it to the index", "warning")
