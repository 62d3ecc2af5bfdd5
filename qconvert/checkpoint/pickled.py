"""A folder of `pytorch_model.bin` files, shown as the safetensors files that they would be.

Only torch's `weights_only` loader reads them, so no code in them runs. It maps a file, and the tensors of one batch at
a time are copied from that map into a scratch file.
"""

import re
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, folder_of, read_document
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.checkpoint.unindexed_files import names_a_part
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.header import LFS_POINTER_START, Tensor
from qconvert.io.header_writer import write_header
from qconvert.io.json_documents import broken_file, dump_json, lfs_pointer_error
from qconvert.io.origin import Folder, Origin
from qconvert.io.store import Extent, Place, Store

STEP_BYTES = 64 << 20  # about this much of a mapped file is touched at one time
_PICKLE_NAME = re.compile(r"pytorch_(model(?:-\d+-of-\d+)?)\.bin|(diffusion_pytorch_model(?:-\d+-of-\d+)?)\.bin")
_INDEX_ENDING = ".index.json"
_DTYPES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.int16": "I16",
    "torch.int8": "I8",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}


class _Translation(NamedTuple):
    """What a pickle or its index looks like in the safetensors format."""

    head: bytes  # a shard's header, or the whole of an index
    size: int
    aliases: list[list[str]]  # sets of names that are one tensor


def safetensors_name(file: str) -> str | None:
    """Returns the name that a model's pickled shard or index has in the other format, or None for any other file."""
    match = _PICKLE_NAME.fullmatch(file.removesuffix(_INDEX_ENDING))
    if match is None:
        return None
    stem = match[1] or match[2]
    suffix = INDEX_SUFFIX if file.endswith(_INDEX_ENDING) else SUFFIX
    return stem + suffix


def is_pickled(origin: Origin) -> bool:
    """Returns whether the model at the top of an origin has pickles and no safetensors."""
    top_files = [file for file in origin.files if not folder_of(file)]
    if any(_is_model_safetensors(file) for file in top_files):
        return False
    return any(safetensors_name(file) for file in top_files)


def _is_model_safetensors(file: str) -> bool:
    if names_a_part(file) or is_leftover(file) or file.startswith("adapter_"):
        return False
    return file.endswith((SUFFIX, INDEX_SUFFIX))


class PickledFolder(Folder):
    """A local folder whose pickles go by safetensors names, and read as such.

    `names` maps each such name to the real one. By default the pickles are those of the model at the top.
    """

    def __init__(self, path: Path, names: Mapping[str, str] | None = None) -> None:
        super().__init__(path)
        self._real_folder = Folder(path)
        self._real_names = names or _model_pickles(self._real_folder)
        self._translations: dict[str, _Translation] = {}

    @cached_property
    def files(self) -> Mapping[str, int]:
        pickles = set(self._real_names.values())
        sizes = {file: size for file, size in self._real_folder.files.items() if file not in pickles}
        self.dangling = self._real_folder.dangling
        self.unreadable = self._real_folder.unreadable
        for file in self._real_names:
            sizes[file] = self._translate(file).size
        return sizes

    @property
    def aliases(self) -> list[list[str]]:
        """The sets of names that share one tensor, as tied weights do, in the files that have been opened."""
        aliases = []
        for translation in self._translations.values():
            aliases += translation.aliases
        return aliases

    def are_equal(self, first: Extent, second: Extent) -> bool:
        """Compares the values of two tensors of one shape and dtype. No tie survives between two files."""
        rows = len(self._load(first.file)[first.name])
        step = _rows_per_step(rows, 2 * first.size)
        for start in range(0, rows, step):
            # Each step maps the files anew, since pages count as memory while they are mapped.
            first_rows = self._load(first.file)[first.name][start : start + step]
            second_rows = self._load(second.file)[second.name][start : start + step]
            if not first_rows.equal(second_rows):
                return False
        return True

    def real(self, file: str) -> str:
        return self._real_names.get(file, file)

    def label(self, file: str) -> str:
        return super().label(self.real(file))

    def leads_outside(self, file: str) -> bool:
        return super().leads_outside(self.real(file))

    def stamp(self, file: str) -> str:
        return super().stamp(self.real(file))

    def size(self, file: str) -> int | None:
        if file in self._real_names:
            return self._translate(file).size
        return super().size(file)

    def read(self, file: str, offset: int, count: int) -> bytes:
        """Returns bytes of a file. Of a pickle only the header can be read so; its tensors come through `store`."""
        if file not in self._real_names:
            return super().read(file, offset, count)
        head = self._translate(file).head
        if offset + count > len(head):
            raise InputError(f"{self.label(file)} is quantized in a form that is read only from safetensors.")
        return head[offset : offset + count]

    @contextmanager
    def store(self, extents: Sequence[Extent], scratch: Path | None = None) -> Generator[Store]:
        """Copies these tensors into one spool file in the folder `scratch`, and opens a store of them there."""
        by_file = attrgetter("file")
        with tempfile.TemporaryFile(dir=scratch) as spool:
            places = {}
            for file, file_extents in groupby(sorted(extents, key=by_file), by_file):
                places.update(self._copy_tensors(file, file_extents, spool))
            spool.flush()
            yield Store(places)

    def _copy_tensors(self, file: str, extents: Iterable[Extent], spool: IO[bytes]) -> dict[str, Place]:
        """Appends tensors of one pickle to a spool file, some rows at a time, and returns their places there."""
        import torch

        places = {}
        tensors = self._load(file)
        touched_bytes = 0
        for extent in extents:
            places[extent.name] = Place(spool.fileno(), spool.tell(), extent.size, self.label(file))
            if extent.size == 0:
                continue
            name = extent.stored_as or extent.name
            rows = len(torch.atleast_1d(tensors[name]))
            step = _rows_per_step(rows, extent.size)
            for start in range(0, rows, step):
                touched_bytes += spool.write(_bytes_of_rows(tensors[name], start, start + step))
                if touched_bytes >= STEP_BYTES // 2:  # pages count as memory while they are mapped
                    tensors = self._load(file)
                    touched_bytes = 0
        return places

    def _read_ahead(self, extents: Sequence[Extent]) -> None:
        """Does nothing, since only torch knows the offsets in the real files."""

    def _translate(self, file: str) -> _Translation:
        if file not in self._translations:
            translate = self._translate_index if file.endswith(INDEX_SUFFIX) else self._translate_shard
            self._translations[file] = translate(file)
        return self._translations[file]

    def _translate_index(self, file: str) -> _Translation:
        index = read_document(self._real_folder, self.real(file), is_index=True) or {}
        weight_map = index.get("weight_map")
        if isinstance(weight_map, dict):
            weight_map = {name: safetensors_name(str(shard)) or shard for name, shard in weight_map.items()}
        text = dump_json(index | {"weight_map": weight_map})
        return _Translation(text, len(text), aliases=[])

    def _translate_shard(self, file: str) -> _Translation:
        entries = []
        names_by_view: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._load(file).items():
            entries.append(Tensor(name, _DTYPES[str(tensor.dtype)], tuple(tensor.shape)))
            view = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            names_by_view[view].append(name)
        head, size = write_header(self.label(file), entries, {"format": "pt"})
        return _Translation(head, size, aliases=[names for names in names_by_view.values() if len(names) > 1])

    def _load(self, file: str) -> dict[str, Any]:
        """Maps a pickle into memory, and returns its tensors by name."""
        label = self.label(file)
        with open(self._open(self.real(file)), "rb") as handle:
            if handle.read(len(LFS_POINTER_START)) == LFS_POINTER_START:
                raise lfs_pointer_error(label)
            if not zipfile.is_zipfile(handle):
                problem = "it is cut short, or in the format of torch before 1.6, which cannot be mapped"
                raise broken_file(label, problem, "Download it again, or save it again with a later torch")
        return _checked_state_dict(_unpickle(self.path / self.real(file), label), label)


def _model_pickles(folder: Folder) -> dict[str, str]:
    """Returns the real name of each of the model's pickles and their index, by its safetensors name."""
    real_names = {}
    for file in folder.files:
        name = safetensors_name(file)
        if name:
            real_names[name] = file
    return real_names


def _rows_per_step(rows: int, size: int) -> int:
    """Returns how many rows make about `STEP_BYTES`, where all of them take `size` bytes."""
    return max(rows * STEP_BYTES // max(size, 1), 1)


def _bytes_of_rows(tensor: Any, start: int, stop: int) -> memoryview:
    """Returns a copy of some rows of a torch tensor, as safetensors stores them."""
    import torch

    rows = torch.atleast_1d(tensor.detach())[start:stop]
    contiguous = rows.clone(memory_format=torch.contiguous_format)
    return memoryview(contiguous.view(-1).view(torch.uint8).numpy().data)


def _unpickle(path: Path, label: str) -> Any:
    """Loads a file with the loader that runs no code."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # a pickle can fail in any way
        code = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        message = " ".join(str(error).split())
        cause = f"it needs the code {code[1]:.100}" if code else f"{message:.150}"
        problem = f"torch's weights_only loader refuses it ({cause})"
        raise broken_file(label, problem, "Download it again, or save only the model's state_dict") from None


def _checked_state_dict(content: Any, label: str) -> dict[str, Any]:
    """Returns a pickle's content, once it is known to be named tensors that safetensors can hold."""
    import torch

    mend = "Save only the model's state_dict"
    if not isinstance(content, dict) or not content or len(content) > limits.TENSORS:
        raise broken_file(label, "it is not a state_dict", mend)
    for name, tensor in content.items():
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.is_cpu
        if not (isinstance(name, str) and is_dense and str(tensor.dtype) in _DTYPES):
            raise broken_file(label, f"its entry {name!r:.100} is not a tensor that safetensors can hold", mend)
    return content
