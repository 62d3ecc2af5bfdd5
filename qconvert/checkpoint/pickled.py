"""A folder of `pytorch_model.bin` files, shown as the safetensors files that they would be.

Only torch's `weights_only` loader reads them, so no code in them runs. It maps a file, and the tensors of one batch at
a time are copied from that map into a scratch file.
"""

import re
import tempfile
import warnings
import zipfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, folder_of, read_document
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.checkpoint.unindexed_files import names_a_part
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.header import Tensor
from qconvert.io.header_writer import write_header
from qconvert.io.json_documents import broken_file, dump_json
from qconvert.io.origin import Folder, Origin
from qconvert.io.store import Extent, Place, Store

_NAME = re.compile(r"pytorch_(model(?:-\d+-of-\d+)?)\.bin|(diffusion_pytorch_model(?:-\d+-of-\d+)?)\.bin")
_INDEX = ".index.json"
_DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL", "uint8": "U8"}
_DTYPES |= {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8"}
_DTYPES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
STEP_BYTES = 64 << 20


class Outline(NamedTuple):
    head: bytes
    size: int
    aliases: list[list[str]]  # sets of names that are one tensor


def shown_as(file: str) -> str | None:
    """The name of a model's pickled shard or index in the other format."""
    found = _NAME.fullmatch(file.removesuffix(_INDEX))
    return found and (found[1] or found[2]) + (INDEX_SUFFIX if file.endswith(_INDEX) else SUFFIX)


def is_pickled(origin: Origin) -> bool:
    """Whether the model at its top has pickles and no safetensors."""
    top = [file for file in origin.files if not folder_of(file)]
    others = (file for file in top if not (names_a_part(file) or is_leftover(file) or file.startswith("adapter_")))
    has_own = any(file.endswith((SUFFIX, INDEX_SUFFIX)) for file in others)
    return not has_own and any(map(shown_as, top))


class PickledFolder(Folder):
    def __init__(self, path: Path, names: Mapping[str, str] | None = None) -> None:
        """`names` has the real name of each file that is shown otherwise. By default those are the model's own."""
        super().__init__(path)
        self._plain, self._outlines = Folder(path), dict[str, Outline]()
        self._names = names or {shown: file for file in self._plain.files if (shown := shown_as(file))}

    @cached_property
    def files(self) -> Mapping[str, int]:
        others = {file: size for file, size in self._plain.files.items() if file not in self._names.values()}
        self.dangling, self.unreadable = self._plain.dangling, self._plain.unreadable
        return others | {file: self.size(file) or 0 for file in self._names}

    @property
    def aliases(self) -> list[list[str]]:
        return [names for outline in self._outlines.values() for names in outline.aliases]

    def are_equal(self, first: Extent, second: Extent) -> bool:
        """For tensors of one shape and dtype in two files, between which no tie survives."""
        rows = len(self._load(first.file)[first.name])
        height = max(rows * STEP_BYTES // max(2 * first.size, 1), 1)
        bands = (
            [self._load(e.file)[e.name][at : at + height] for e in (first, second)] for at in range(0, rows, height)
        )
        return all(one.equal(other) for one, other in bands)

    def real(self, file: str) -> str:
        return self._names.get(file, file)

    def label(self, file: str) -> str:
        return super().label(self.real(file))

    def leads_outside(self, file: str) -> bool:
        return super().leads_outside(self.real(file))

    def stamp(self, file: str) -> str:
        return super().stamp(self.real(file))

    def size(self, file: str) -> int | None:
        return self._outline(file).size if file in self._names else super().size(file)

    def read(self, file: str, offset: int, count: int) -> bytes:
        if file not in self._names:
            return super().read(file, offset, count)
        if offset + count > len(head := self._outline(file).head):
            raise InputError(f"{self.label(file)} is quantized in a form that is read only from safetensors.")
        return head[offset : offset + count]

    @contextmanager
    def store(self, extents: Sequence[Extent], scratch: Path | None = None) -> Generator[Store]:
        import torch

        with tempfile.TemporaryFile(dir=scratch) as spool:
            places = {}
            for file, some in groupby(sorted(extents, key=attrgetter("file")), attrgetter("file")):
                tensors, touched = self._load(file), 0
                for extent in some:
                    places[extent.name] = Place(spool.fileno(), spool.tell(), extent.size, self.label(file))
                    name = extent.stored_as or extent.name
                    rows = len(torch.atleast_1d(tensors[name]))
                    height = max(rows * STEP_BYTES // max(extent.size, 1), 1)
                    for start in range(0, rows if extent.size else 0, height):
                        piece = torch.atleast_1d(tensors[name].detach())[start : start + height]
                        piece = piece.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
                        if (touched := touched + spool.write(piece.numpy().data)) >= STEP_BYTES // 2:
                            tensors, touched = self._load(file), 0  # pages count as memory while they are mapped
            spool.flush()
            yield Store(places)

    def _read_ahead(self, extents: Sequence[Extent]) -> None:
        """Offsets in the real files are torch's to know."""

    def _outline(self, file: str) -> Outline:
        if file in self._outlines:
            return self._outlines[file]
        if file.endswith(INDEX_SUFFIX):
            index = read_document(self._plain, self.real(file), is_index=True) or {}
            listed = index.get("weight_map")
            if isinstance(listed, dict):
                listed = {name: shown_as(str(shard)) or shard for name, shard in listed.items()}
            text = dump_json(index | {"weight_map": listed})
            return self._outlines.setdefault(file, Outline(text, len(text), []))
        tensors, same = self._load(file), dict[object, list[str]]()
        for name, held in tensors.items():
            same.setdefault((held.data_ptr(), held.dtype, held.shape, held.stride()), []).append(name)
        described = (Tensor(name, _DTYPES[str(t.dtype)[6:]], tuple(t.shape)) for name, t in tensors.items())
        head, size = write_header(self.label(file), described, {"format": "pt"})
        return self._outlines.setdefault(file, Outline(head, size, [each for each in same.values() if each[1:]]))

    def _load(self, file: str) -> dict[str, Any]:
        import torch

        label = self.label(file)
        with open(self._open(self.real(file)), "rb") as handle:
            if handle.read(8) == b"version ":
                raise broken_file(label, "it is a Git LFS pointer, not the file itself", "Run `git lfs pull`")
            if not zipfile.is_zipfile(handle):
                problem = "it is cut short, or in the format of torch before 1.6, which cannot be mapped"
                raise broken_file(label, problem, "Download it again, or save it again with a later torch")
        try:
            with warnings.catch_warnings(action="ignore"):
                tensors = torch.load(self.path / self.real(file), "cpu", weights_only=True, mmap=True)
        except Exception as error:  # a pickle can fail in any way
            found = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            cause = f"it needs the code {found[1]:.100}" if found else " ".join(str(error).split())[:150]
            problem = f"torch's weights_only loader refuses it ({cause})"
            raise broken_file(label, problem, "Download it again, or save only the model's state_dict") from None
        if not isinstance(tensors, dict) or not tensors or len(tensors) > limits.TENSORS:
            raise broken_file(label, "it is not a state_dict", "Save only the model's state_dict")
        for name, held in tensors.items():
            is_plain = isinstance(held, torch.Tensor) and held.layout == torch.strided and held.is_cpu
            if not (isinstance(name, str) and is_plain and str(held.dtype)[6:] in _DTYPES):
                problem = f"its entry {name!r:.100} is not a tensor that safetensors can hold"
                raise broken_file(label, problem, "Save only the model's state_dict")
        return tensors
