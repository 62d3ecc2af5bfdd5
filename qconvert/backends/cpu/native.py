"""Kernels as machine code: compiled by Numba at first use, and cached as object files.

Numba's own cache needs Numba, which takes 0.4 s and 60 MB to start. An object file needs only LLVM's loader.
"""

import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding as llvm

from qconvert.backends.cpu.arguments import Kernel
from qconvert.io.system import user_cache

_FOLDER = Path(__file__).parent
_KERNEL_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)  # a call through it lets Python's lock go
_LOADING = threading.Lock()
CHECKSUM_BYTES = 32


class Compiled(NamedTuple):
    """A kernel that is loaded. Other kernels call it by its address, and Python through `call`."""

    address: int
    call: Kernel


@cache
def kernel(name: str, *variant: object) -> Compiled:
    """Returns a kernel, which is compiled unless the cache has it.

    `name` is "module.function": a function in this package, which makes the kernel when it is called with `variant`.
    """
    with _LOADING:
        return _load(name, variant)


@cache  # threads that missed the cache of `kernel` together must still load it only once
def _load(name: str, variant: tuple[object, ...]) -> Compiled:
    symbol = _symbol(name, variant)
    code = next(_cached(symbol), None)
    if not code:
        code = _compile(symbol, name, variant)
        _save(symbol, code)
    loader = _loader()
    loader.add_object_file(llvm.ObjectFileRef.from_data(code))
    loader.finalize_object()
    address = loader.get_function_address(symbol)
    return Compiled(address, _KERNEL_PROTOTYPE(address))


@cache
def _loader() -> Any:
    """Returns LLVM's execution engine, which links object files into this process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    empty_module = llvm.parse_assembly("")
    machine = llvm.Target.from_default_triple().create_target_machine()
    return llvm.create_mcjit_compiler(empty_module, machine)


def _symbol(name: str, variant: tuple[object, ...]) -> str:
    """Returns a name for a kernel and its file, which changes whenever its machine code could."""
    function_name = name.rpartition(".")[2]
    description = repr((_build_identity(), name, variant))
    return f"{function_name}_{hashlib.sha256(description.encode()).hexdigest()[:24]}"


@cache
def _build_identity() -> tuple[object, ...]:
    """Returns all that any kernel's code depends on: the sources that are compiled in, LLVM and the processor."""
    schemes_folder = _FOLDER.parents[1] / "schemes"
    files = sorted([*_FOLDER.glob("*.py"), _FOLDER.parent / "base.py", *schemes_folder.glob("*.py")])
    sources = hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())
    return sources, llvm.llvm_version_info, llvm.get_process_triple(), cpu, features, os.environ.get("NUMBA_ENABLE_AVX")


def _compile(symbol: str, name: str, variant: tuple[object, ...]) -> bytes:
    """Returns an object file that exports the kernel as `symbol`, and needs nothing of Numba's."""
    from qconvert.backends.cpu import simd

    module = _llvm_module(symbol, name, variant)
    target = llvm.Target.from_triple(simd.TRIPLE)
    machine = target.create_target_machine(simd.CPU_NAME, simd.CPU_FEATURES, opt=3, jit=True)
    # The wrapper would report errors through Numba. No kernel has any, which LLVM can now see, and so it drops that.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    calls_numba = any(function.name.startswith("numba_") for function in module.functions)
    assert not calls_numba, f"{name} can raise an exception"
    code: bytes = machine.emit_object(module)
    return code


def _llvm_module(symbol: str, name: str, variant: tuple[object, ...]) -> Any:
    """Has Numba translate a kernel to LLVM's code, in which `symbol` is then the only name that is exported."""
    from numba import cfunc

    module_name, _, function_name = name.partition(".")
    make_kernel = getattr(import_module(f"{__package__}.{module_name}"), function_name)
    compiled = cfunc("void(int64, int64)", error_model="numpy", _nrt=False)(make_kernel(*variant))
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    return module


def _cache_folders() -> list[Path]:
    """Returns the folders that may hold compiled kernels, in order of preference."""
    chosen_folder = os.environ.get("NUMBA_CACHE_DIR")
    if chosen_folder:
        return [Path(chosen_folder, "qconvert")]
    return [_FOLDER / "__pycache__", user_cache()]


def _cached(symbol: str) -> Iterator[bytes]:
    """Yields each intact copy of a kernel. A file begins with a checksum, since a damaged one could do anything."""
    for folder in _cache_folders():
        try:
            content = (folder / f"{symbol}.kernel").read_bytes()
        except OSError:
            continue
        code = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] == _checksum(symbol, code):
            yield code


def _checksum(symbol: str, code: bytes) -> bytes:
    """The checksum covers the symbol too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(symbol.encode() + code).digest()


def _save(symbol: str, code: bytes) -> None:
    """Keeps a kernel in the first folder that is writable. If none is, every run compiles."""
    for folder in _cache_folders():
        draft = folder / f"{uuid.uuid4().hex}.draft"
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(_checksum(symbol, code) + code)
                draft.replace(folder / f"{symbol}.kernel")
                return
            finally:
                draft.unlink(missing_ok=True)
