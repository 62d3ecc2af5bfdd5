"""Kernels as machine code: compiled by Numba at first use, and cached as object files.

Numba's own cache needs Numba, which takes 0.4 s and 60 MB to start. An object file needs only LLVM's loader.
"""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm

_HERE = Path(__file__).parent
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)  # a call through it lets Python's lock go
_LOADING = threading.Lock()


class Compiled(NamedTuple):
    address: int
    call: Callable[[int, int], None]


@cache
def kernel(name: str, *variant: object) -> Compiled:
    """`name` is a module of this package and one of its functions, which makes the kernel from `variant`."""
    with _LOADING:
        return _load(name, variant)


@cache
def _load(name: str, variant: tuple[object, ...]) -> Compiled:
    symbol = f"{name.rpartition('.')[2]}_{hashlib.sha256(repr((_identity(), name, variant)).encode()).hexdigest()[:24]}"
    code = next(_cached(symbol), None) or _save(symbol, _compile(symbol, name, variant))
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    address = _engine().get_function_address(symbol)
    return Compiled(address, _SIGNATURE(address))


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), llvm.Target.from_default_triple().create_target_machine()
    )


@cache
def _identity() -> tuple[object, ...]:
    """All that the code depends on: the sources that are compiled in, LLVM and the processor."""
    files = sorted([*_HERE.glob("*.py"), _HERE.parent / "base.py", *(_HERE.parents[1] / "schemes").glob("*.py")])
    sources = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
    return sources, llvm.llvm_version_info, llvm.get_process_triple(), cpu, features, os.environ.get("NUMBA_ENABLE_AVX")


def _compile(symbol: str, name: str, variant: tuple[object, ...]) -> bytes:
    from numba import cfunc

    from qconvert.backends.cpu.simd import TARGET

    module, _, maker = name.partition(".")
    function = getattr(import_module(f"{__package__}.{module}"), maker)(*variant)
    compiled = cfunc("void(int64, int64)", error_model="numpy", _nrt=False)(function)
    code = llvm.parse_assembly(compiled.inspect_llvm())
    for each in (*code.functions, *code.global_variables):
        if each.name == compiled.native_name:
            each.name = symbol
        elif not each.is_declaration:
            each.linkage = "internal"
    triple, cpu, features = TARGET
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)
    # The wrapper would report errors through Numba. No kernel has any, which LLVM can now see, and so it drops that.
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    builder.getModulePassManager().run(code, builder)
    assert not any(each.name.startswith("numba_") for each in code.functions), f"{name} can raise an exception"
    emitted: bytes = machine.emit_object(code)
    return emitted


def _folders() -> list[Path]:
    if asked := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(asked, "qconvert")]
    return [_HERE / "__pycache__", Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qconvert")]


def _cached(symbol: str) -> Iterator[bytes]:
    """A file begins with its own checksum, since running a damaged one could do anything."""
    for folder in _folders():
        with suppress(OSError):
            content = (folder / f"{symbol}.kernel").read_bytes()
            if content[:32] == _checksum(symbol, content[32:]):
                yield content[32:]


def _checksum(symbol: str, code: bytes) -> bytes:
    """With the symbol, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(symbol.encode() + code).digest()


def _save(symbol: str, code: bytes) -> bytes:
    """If no folder is writable, every run compiles."""
    for folder in _folders():
        draft = folder / f"{uuid.uuid4().hex}.draft"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(_checksum(symbol, code) + code)
                draft.replace(folder / f"{symbol}.kernel")
                break
            finally:
                draft.unlink(missing_ok=True)
    return code
