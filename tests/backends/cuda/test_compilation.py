"""The kernels compile for real GPUs, from the backend's own arguments, to the instructions that we rely on."""

import re
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from qconvert.schemes.formats import BF16, E4M3FNUZ, E8M0, F16, F32, INT4
from qconvert.schemes.scheme import SCHEMES
from tests.backends import parity
from tests.backends.cuda.interpreter import host_backend
from tests.sweeps import sample

FORBIDDEN = re.compile(
    r"""\b(?: div\.full | div\.approx | rcp\.approx  # an approximate quotient
    | mad\.r | (?:add|sub|mul)\.f32                 # with no rounding mode, and so free to be fused
    | \S+\.ftz                                      # subnormals flushed to zero
    | cvt\.\S*(?:e4m3|e5m2)x2\.f16                   # a cast that rounds twice
    )\S*""",
    re.VERBOSE,
)


@pytest.fixture
def ptx_of(monkeypatch):
    """Runs one of `parity`'s steps, with each launch compiled for an architecture in place of being run."""
    compiled = []

    def launcher(kernel, grid):
        return lambda *arguments, **options: compiled.append(kernel.run(*arguments, grid=grid, warmup=True, **options))

    def checked(kernel, architecture):
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 48 * 1024
        assert not kernel.metadata.enable_fp_fusion  # which also keeps the assembler from fusing
        ptx = re.sub(r"//.*|\.file.*", "", kernel.asm["ptx"])
        assert f".target sm_{architecture}" in ptx
        assert not FORBIDDEN.findall(ptx)
        assert "cp.async" not in ptx  # a pipelined loop
        return ptx

    def compile_for(architecture, step, *arguments, **options):
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{architecture}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        compiled.clear()
        step(host_backend(), *arguments, **options)
        return [checked(kernel, architecture) for kernel in compiled]

    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    return compile_for


def encoding(name, shape=(256, 512), format=BF16, **options):
    tile = parity.weights(shape, format)
    return tile, parity.scaling_for(SCHEMES[name], tile, format, **options)


@sample(architecture=["80", "100"])
@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        (80, ["fp8-block128", "int8-row"]),
        (89, ["fp8-tensor", "fp8-token"]),
        (90, ["fp8-group128", "int4-group32-asym"]),
        (100, ["nvfp4", "mxfp8"]),
    ],
    ids=["sm_80", "sm_89", "sm_90", "sm_100"],
)
def test_kernels_divide_exactly_and_move_whole_vectors(ptx_of, architecture, names):
    for name in names:
        tile, chosen = encoding(name)
        (ptx,) = ptx_of(architecture, parity.encode, tile, chosen, compare=False)
        assert "div.rn.f32" in ptx
        assert ("e4m3x2" in ptx) == (architecture >= 90 and "fp" in name)
        assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.v4.b32"}
    coded, _ = parity.encode(parity.REFERENCE, tile, chosen)
    assert "st.global.v4.b32" in ptx_of(architecture, parity.decode, coded, BF16, compare=False)[0]
    encode, compare = ptx_of(architecture, parity.encode_under, tile, coded)
    assert "div.rn.f32" in encode
    assert "div.rn.f32" in compare


@sample(name=["nvfp4"])
@pytest.mark.parametrize(
    ("architecture", "name", "shape", "format"),
    [
        (80, "int8-row-asym", (2, 40000), F16),
        (89, "int4-group32", (32, 512), BF16),
        (90, "nvfp4", (32, 512), BF16),
        (100, "fp8-e5m2-block128", (130, 256), F32),
    ],
    ids=str,
)
def test_the_search_compiles(ptx_of, architecture, name, shape, format):
    tile, chosen = encoding(name, shape, format, rule="search")
    _, search, _ = ptx_of(architecture, parity.encode, tile, chosen, compare=False)
    assert "cvt.rzi.s32.f32" in search


@sample(rule=["max"])
@pytest.mark.parametrize("rule", ["max", "search"])
def test_a_single_value_compiles(ptx_of, rule):
    """Triton makes a constant of any argument that is 1, which its interpreter does not."""
    kernels = ptx_of(89, parity.encode, *encoding("int4-group32-asym", (1, 1), rule=rule))
    assert kernels
    assert all("div.rn.f32" in ptx for ptx in kernels)


def test_other_tools_tiles_compile(ptx_of):
    packed = parity.random_coded(INT4, (8, 512), (1, 128), F16, zeros=True)
    assert "div.rn.f32" in ptx_of(90, parity.encode, packed, parity.scaling_for(SCHEMES["nvfp4"], packed))[0]
    assert "cvt.rn.f16" in ptx_of(90, parity.decode, packed, F16)[0]
    assert "st.global.v" not in ptx_of(80, parity.amax, parity.random_coded(E4M3FNUZ, (8, 512), (1, 32), E8M0))[0]
