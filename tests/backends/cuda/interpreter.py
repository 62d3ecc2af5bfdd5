"""The CUDA backend with no GPU: a stream that runs nothing until it is waited for, and Triton's interpreter.

The interpreter has a process of its own, since the choice is made as triton is imported.
"""

import contextlib
import importlib
import os
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

JUNK = 0x5A
_current = threading.local()


class LazyStream(TorchFunctionMode):
    """As late as a real stream may be. Memory holds junk until its turn, and host memory must last until then."""

    def __init__(self):
        super().__init__()
        self.work, self.log, self.pinned = [], [], []

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.Tensor.new_empty:
            return function(*arguments, **options).fill_(JUNK)
        if function is torch.Tensor.to:
            assert options["non_blocking"]
            made = torch.full_like(arguments[0], JUNK)
            self._copy("upload", arguments[0], made)
            return made
        if function is torch.Tensor.copy_:
            assert options["non_blocking"]
            return self._copy("download", *arguments)
        return function(*arguments, **options)

    def _copy(self, direction, host, tensor):
        assert (host.shape, host.dtype, host.is_contiguous()) == (tensor.shape, tensor.dtype, True)
        self.pinned = [entry for entry in self.pinned if entry[2]() is not None]
        owners = [alive for start, size, alive in self.pinned if 0 <= host.data_ptr() - start < size]
        if owners:  # a real copy knows only the address, so this one must not keep the memory alive
            start, dtype, shape = host.data_ptr() - owners[0]().ctypes.data, host.dtype, host.shape
            host = None

        def run():
            held = host
            if owners:
                assert owners[0]() is not None, "pinned memory was dropped before its copy ran"
                held = torch.from_numpy(owners[0]()[start : start + tensor.nbytes]).view(dtype).view(shape)
            tensor.copy_(held) if direction == "upload" else held.copy_(tensor)

        self.add(direction if owners else f"unpinned {direction}", run)

    def add(self, what, run):
        self.log.append(what)
        self.work.append(run)

    def synchronize(self):
        self.log.append("wait")
        with torch._C.DisableTorchFunction():
            while self.work:
                self.work.pop(0)()


def host_backend():
    """The real backend on the real `Card`, but for what those ask of CUDA itself."""
    from qconvert.backends.cuda.backend import CudaBackend
    from qconvert.backends.cuda.card import Card

    class HostCard(Card):
        def __init__(self):
            self.device, self._copying, self._stream = torch.device("cpu"), [], LazyStream()
            self._done = SimpleNamespace(record=lambda stream: None, synchronize=self._stream.synchronize)

        def pinned(self, size):
            array = np.full(size, JUNK, np.uint8)
            self._stream.pinned.append((array.ctypes.data, size, weakref.ref(array)))
            return array

        @contextlib.contextmanager
        def queue(self):
            _current.stream = self._stream
            with self._stream:
                yield
            del _current.stream

    return CudaBackend(HostCard())


def is_queueing():
    return hasattr(_current, "stream")


def install(monkeypatch, pool):
    """From here on, a kernel joins the stream whose queue the thread is in."""
    from qconvert.backends.cuda import launch

    def enqueue(kernel, *arguments):
        name = kernel.fn.__module__, kernel.fn.__name__

        def run():
            after = pickle.loads(pool.submit(_interpret, *name, pickle.dumps(arguments)).result())
            for tensor, result in zip(_tensors(arguments), after, strict=True):
                tensor.copy_(result)

        _current.stream.add(".".join(name).removeprefix("qconvert.backends.cuda."), run)

    monkeypatch.setattr(launch, "_run", enqueue)


def _interpret(module, name, pickled):
    """Pickled by hand, since a pool would move tensors into shared memory."""
    from qconvert.backends.cuda import launch

    arguments = pickle.loads(pickled)
    launch._run(getattr(importlib.import_module(module), name), *arguments)
    return pickle.dumps(_tensors(arguments))


def _tensors(argument):
    if isinstance(argument, tuple):
        return [tensor for part in argument for tensor in _tensors(part)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def fused_multiply_add(x, y, z):
    """Returns x × y + z in FP32, rounded once, as a GPU's instruction does.

    FP64 holds the product exactly. A sum that it cannot hold is rounded to the odd neighbour, which then rounds to
    FP32 as the exact sum would.
    """
    product = x.astype(np.float64) * y
    total = product + z
    part_of_z = total - product
    lost = (product - (total - part_of_z)) + (z - part_of_z)
    is_even = (total.view(np.int64) & 1) == 0
    is_inexact = np.isfinite(total) & (lost != 0)
    neighbour = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where(is_even & is_inexact, neighbour, total).astype(np.float32)


def start():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about overflows that a GPU passes over in silence
    from triton.runtime import interpreter

    # Half its time goes on patching the language afresh at every call, and on overflow checks that it then ignores.
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

    # Triton 3.7's interpreter rounds the product before it adds, and the kernels' division needs the exact remainder.
    def create_fma(x, y, z):
        return interpreter.TensorHandle(fused_multiply_add(x.data, y.data, z.data), z.dtype.scalar)

    interpreter.interpreter_builder.create_fma = create_fma


def process():
    return ProcessPoolExecutor(1, get_context("spawn"), start)
