"""The Numba and Triton loops over columns give the bits of their twin in torch."""

from types import SimpleNamespace

import pytest
import torch

from qconvert.methods.gptq import kernels
from qconvert.methods.gptq.kernels import Columns, numba_columns, torch_columns
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES

# A scheme, its columns, the columns that have their own scales, and the candidates.
CASES = [
    ("nvfp4", 16, 1, 3),
    ("int4-group32-asym", 7, 1, 2),
    ("int3-group32-affine", 6, 1, 2),
    ("fp8-block128", 9, 9, 1),
]


def problem(name, count, scale_columns, candidates, rows=70):
    scheme = (SCHEMES | MLX_SCHEMES)[name]
    random = torch.Generator().manual_seed(count)
    target = torch.randn(2, count, rows, generator=random)
    wanted = target + torch.randn(target.shape, generator=random) / 8
    feedback = torch.randn(2, count, count, generator=random) / 4
    cost = torch.rand(2, count, generator=random)
    steps = (1 + torch.rand(2, scale_columns, candidates, rows, generator=random)) / scheme.element.largest
    zero_points = torch.rand(steps.shape, generator=random) * scheme.element.top_code * scheme.is_asymmetric
    if not scheme.affine:
        zero_points.round_()
    return Columns(wanted, target, feedback, cost, steps, zero_points), scheme


def assert_twins(outcome, columns, scheme):
    expected = torch_columns.round_columns(columns, scheme)
    assert torch.equal(outcome.grid, expected.grid)
    assert torch.equal(outcome.candidate, expected.candidate)
    assert len(outcome.candidate.unique()) == columns.steps.shape[2]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_numba_on_any_number_of_threads(monkeypatch, case, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(numba_columns, "ROUNDINGS_A_THREAD", 1)
    columns, scheme = problem(*case)
    assert_twins(kernels.round_columns(columns, scheme), columns, scheme)


def interpreted_outcomes():
    from qconvert.methods.gptq.kernels import triton_columns

    return [[part.tolist() for part in triton_columns.round_columns(*problem(*case))] for case in CASES]


def test_triton_under_its_interpreter():
    pytest.importorskip("triton")
    from tests.backends.cuda import interpreter

    with interpreter.process() as process:
        outcomes = process.submit(interpreted_outcomes).result()
    for case, outcome in zip(CASES, outcomes, strict=True):
        assert_twins(kernels.Outcome(*map(torch.tensor, outcome)), *problem(*case))


def test_triton_compiles_with_no_fused_or_approximate_arithmetic(monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from qconvert.methods.gptq.kernels import triton_columns
    from tests.backends.cuda.test_compilation import FORBIDDEN

    compiled = []

    def launcher(kernel, grid):
        return lambda *arguments, **options: compiled.append(kernel.run(*arguments, grid=grid, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    triton_columns.round_columns(*problem(*CASES[0]))
    (kernel,) = compiled
    assert kernel.asm["cubin"]
    assert not FORBIDDEN.findall(kernel.asm["ptx"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_triton_on_a_card(case):
    from qconvert.methods.gptq.kernels import triton_columns

    columns, scheme = problem(*case)
    outcome = triton_columns.round_columns(Columns(*(tensor.cuda() for tensor in columns)), scheme)
    assert_twins(kernels.Outcome(*(tensor.cpu() for tensor in outcome)), columns, scheme)
