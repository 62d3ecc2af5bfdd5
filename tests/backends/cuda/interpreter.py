"""The CUDA backend on Triton's interpreter, in a process of its own: the choice is made as triton is imported."""

import contextlib
import functools
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

import torch

from qconvert.backends.base import Backend


class HostCard:
    """A card whose memory is the host's."""

    device = torch.device("cpu")
    queue = contextlib.nullcontext

    def __init__(self, index=0):
        self.index = index

    def pinned(self, size):
        return torch.full((size,), 0xA5, dtype=torch.uint8)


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


@functools.cache
def _backend():
    from qconvert.backends.cuda.backend import CudaBackend

    return CudaBackend(HostCard())


def _call(patch_values, method, *arguments):
    from qconvert.backends.cuda import launch

    with mock.patch.object(launch, "PATCH_VALUES", patch_values or launch.PATCH_VALUES):
        return getattr(_backend(), method)(*arguments)


def process():
    return ProcessPoolExecutor(1, get_context("spawn"), start)


class Interpreted(Backend):
    def __init__(self, pool, patch_values=None):
        super().__init__()
        self._call = lambda *arguments: pool.submit(_call, patch_values, *arguments).result()

    def amax(self, tile):
        return self._call("amax", tile)

    def encode(self, tile, scaling, importance=None):
        return self._call("encode", tile, scaling, importance)

    def decode(self, tile, format):
        return self._call("decode", tile, format)

    def _compare(self, reference, candidate, gain):
        return self._call("_compare", reference, candidate, gain)
