"""The solver alone, on seeded weights and correlated inputs."""

import pytest
import torch

from qconvert.backends import reference
from qconvert.methods.gptq import grid, solver
from qconvert.methods.gptq.least_squares import Moments
from qconvert.methods.gptq.row_feedback import OutputMetric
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
    return grid.nearest_values(weight, rounder, shared)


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


def task_of(x, weight, shared, metric=None):
    return solver.Task([weight], Moments(x.T @ x, x.new_zeros(weight.T.shape), len(x)), shared, metric)


@pytest.mark.parametrize("name", ["nvfp4", "int4-group128-asym", "fp8-block128"])
def test_a_batch_gives_each_member_its_own_solution_and_retries_only_those_that_need_it(name, monkeypatch):
    cases = [case(name, seed, tokens=512 << seed) for seed in range(3)]
    cases[1][0][:, 7] += 1e3 * cases[1][0][:, 8:40].sum(1)
    tasks = [task_of(x, weight, shared) for x, weight, _, shared in cases]
    rounder = cases[0][2]
    alone = [solver.compensate_batch([task], rounder)[0][0] for task in tasks]

    sizes = []
    solve = solver._solve
    monkeypatch.setattr(solver, "_solve", lambda tasks, *others: sizes.append(len(tasks)) or solve(tasks, *others))
    for single, (member,) in zip(alone, solver.compensate_batch(tasks, rounder), strict=True):
        assert (single.grid == member.grid).float().mean() > 0.98
    assert sizes[0] == 3 and set(sizes[1:]) == {1}


@pytest.mark.parametrize("name", ["nvfp4", "int4-group32-asym", "int8-row"])
def test_feedback_between_rows_lowers_the_error_that_the_outputs_metric_sees(name):
    x, weight, rounder, shared = case(name, rows=100)
    gradients = case(name, seed=1, columns=100)[0]
    blocks = [part.T @ part for part in gradients.split(60, 1)]
    harms = []
    for metric in (None, OutputMetric(blocks, len(gradients), damping=0.05)):
        ((rounded,),) = solver.compensate_batch([task_of(x, weight, shared, metric)], rounder)
        error = grid.values_of(rounded, rounder, shared) - weight
        harms.append((x @ error.T @ gradients.T).square().sum())
    assert harms[1] < 0.75 * harms[0]


def test_the_kernels_search_for_fixed_scales_is_the_references(monkeypatch):
    x, weight, rounder, shared = case("int8-row")
    expected = grid.searched_scales(weight, rounder, shared, x.square().sum(0))
    monkeypatch.setattr(grid, "KERNEL_SEARCH_VALUES", 0)
    assert all(map(torch.equal, grid.searched_scales(weight, rounder, shared, x.square().sum(0)), expected))


def test_a_move_that_only_fits_noise_is_not_made():
    x, weight, rounder, shared = case("int8-row", tokens=600)
    noise = 5 * torch.randn(len(x), len(weight), generator=torch.Generator().manual_seed(3))
    distances = []
    for held_out in (None, (x[400:], noise[400:])):
        moments = Moments(x[:400].T @ x[:400], x[:400].T @ noise[:400], 400, held_out)
        (rounded,) = solver.compensate([weight], moments, rounder, shared)
        distances.append((x @ (grid.values_of(rounded, rounder, shared) - weight).T).norm())
    assert distances[1] < 0.7 * distances[0]
