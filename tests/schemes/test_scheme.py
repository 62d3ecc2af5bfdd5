import pytest

from qconvert.errors import InputError
from qconvert.schemes.formats import E4M3, E4M3FNUZ, INT8
from qconvert.schemes.presets import ALIASES, scheme_named
from qconvert.schemes.scheme import COLUMN, SCHEMES, Scheme


def test_the_published_names_stay():
    shapes = ("tensor", "token", "group128", "block128")
    assert SCHEMES.keys() >= {
        *("int8-row", "int8-row-asym", "int8-group128", "nvfp4", "mxfp4", "mxfp8"),
        *(f"{family}-{shape}" for family in ("fp8", "fp8-e5m2") for shape in shapes),
        *(f"int4-group{size}{asym}" for size in (32, 64, 128) for asym in ("", "-asym")),
    }


@pytest.mark.parametrize(("typed", "name"), [*ALIASES.items(), (" NVFP4\n", "nvfp4")])
def test_a_name_as_typed_finds_its_scheme(typed, name):
    assert scheme_named(typed) is SCHEMES[name]


@pytest.mark.parametrize(
    ("typed", "hint"), [("int4", "Did you mean int4-group32"), ("zzz", "Choose from .*fp8-block128")]
)
def test_an_unknown_name_lists_the_choices(typed, hint):
    with pytest.raises(InputError, match=f"'{typed}'. {hint}"):
        scheme_named(typed)


def test_schemes_from_other_tools_are_named_like_ours():
    foreign = [Scheme(E4M3, (64, 64)), Scheme(E4M3, (128, 64)), Scheme(E4M3FNUZ, (1, None)), Scheme(INT8, COLUMN)]
    assert [s.name for s in foreign] == ["fp8-block64", "fp8-block128x64", "fp8-e4m3fnuz-token", "int8-column"]


@pytest.mark.parametrize(
    ("name", "shape", "grid"),
    [
        ("fp8-block128", (576, 256), (5, 2)),
        ("fp8-block128", (130, 130), (2, 2)),
        ("fp8-block128", (0, 128), (0, 1)),
        ("fp8-group128", (1, 7), (1, 1)),
        ("fp8-tensor", (576, 256), (1, 1)),
        ("int8-row", (576, 256), (576, 1)),
        ("nvfp4", (3, 33), (3, 3)),
    ],
)
def test_the_grid_of_scales_is_rounded_up(name, shape, grid):
    assert SCHEMES[name].grid(*shape) == grid


def test_only_tensor_wide_scales_are_shared():
    assert {name for name, s in SCHEMES.items() if s.shares_scale} == {"fp8-tensor", "fp8-e5m2-tensor", "nvfp4"}
