"""The solver alone, on seeded weights and correlated inputs."""

import pytest
import torch

from qconvert.backends import reference
from qconvert.methods.gptq import grid, solver
from qconvert.methods.gptq.least_squares import Moments
from qconvert.rounding import rounder_for
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, integer
from qconvert.schemes.presets import scheme_named
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import ROW, Scheme

SCHEMES = ["nvfp4", "mxfp4", "int4-group32", "int4-group128-asym", "int8-row", "fp8-tensor", "fp8-block128"]


def case(name, seed=0, tokens=2048, rows=48, columns=200):
    random, scheme = torch.Generator().manual_seed(seed), scheme_named(name)
    mixing = torch.randn(columns, columns, generator=random) * torch.logspace(0, -2, columns)[:, None]
    x, weight = torch.randn(tokens, columns, generator=random) @ mixing, torch.randn(rows, columns, generator=random)
    rounder = rounder_for(scheme, scheme.scale_format or BF16, ScaleRule("search"))
    return x, weight, rounder, rounder.shared(weight.abs().max().item()) if scheme.shares_scale else None


def solved(x, weight, rounder, shared, lack=None):
    pull = x.new_zeros(weight.T.shape) if lack is None else x.T @ lack
    (rounded,) = solver.compensate([weight], Moments(x.T @ x, pull, len(x)), rounder, shared)
    return grid.values_of(rounded, rounder, shared)


def nearest(weight, rounder, shared):
    return grid.values_of(grid.round_to_nearest(weight, rounder, shared), rounder, shared)


@pytest.mark.parametrize("name", SCHEMES)
def test_outputs_are_far_nearer_than_by_rounding_to_nearest(name):
    x, weight, *how = case(name)
    ours, plain = (((x @ (weight - q).T).norm()) for q in (solved(x, weight, *how), nearest(weight, *how)))
    assert ours < 0.8 * plain


@pytest.mark.parametrize("element", [E2M1, E4M3, E5M2, integer(4), integer(8)], ids=lambda each: each.name)
def test_the_quick_rounding_is_the_references(element):
    t = torch.randn(20000, generator=torch.Generator().manual_seed(1)) * torch.logspace(-4, 5, 20000)
    t, zeros = torch.cat([t, torch.arange(-64, 64) / 8]), torch.tensor(float(element.midpoint * element.is_integer))
    assert torch.equal(grid.to_grid(t.clone(), Scheme(element, ROW), zeros), reference.to_grid(t, element, zeros))


@pytest.mark.parametrize("name", ["nvfp4", "int4-group32", "int8-row"])
@pytest.mark.parametrize("fault", ["one token", "equal columns", "dead columns", "all dead", "one loud column"])
def test_a_degenerate_hessian_leaves_the_weight_near_its_source(name, fault):
    x, weight, *how = case(name, tokens=1 if fault == "one token" else 2048)
    if fault == "equal columns":
        x = x[:, :1].repeat(1, x.shape[1])
    x[:, : {"dead columns": 40, "all dead": 200}.get(fault, 0)] = 0
    x[:, 7] *= 1e6 if fault == "one loud column" else 1
    error = solved(x, weight, *how) - weight
    assert error.norm() < 2.5 * (nearest(weight, *how) - weight).norm()
    assert error[:, :40].norm() < 0.25 * weight[:, :40].norm()


def test_it_makes_up_for_an_error_that_came_before():
    x, weight, *how = case("int8-row")
    lack = x @ (0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(2))).T
    assert (x @ (weight - solved(x, weight, *how, lack)).T + lack).norm() < 0.4 * lack.norm()


def test_no_earlier_error_takes_a_weight_past_the_gate():
    x, weight, *how = case("int8-row")
    found = solved(x, weight, *how, lack=-0.9 * x @ weight.T)
    assert 0.95 < (found * weight).sum() / weight.square().sum() < 1
