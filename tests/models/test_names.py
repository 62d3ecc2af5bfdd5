import random

import pytest

from qconvert.models.names import expert_in, experts_of, glob_of, in_any_expert, is_later_expert, layer_in

WORDS = ["model", "mlp", "w1", "gate_proj", "weight", "7"]


@pytest.mark.parametrize("seed", range(20))
def test_a_name_gives_back_the_parts_that_it_was_made_from(seed):
    chance = random.Random(seed)
    front, middle, inner = (".".join(chance.choices(WORDS, k=chance.randint(1, 3))) for _ in range(3))
    layer, expert = (chance.randrange(10 ** chance.randrange(10)) for _ in range(2))
    experts = f"{front}.layers.{layer}.{middle}.experts"
    name = f"{experts}.{expert}.{inner}"
    assert layer_in(name) == (f"{front}.layers", layer, f"{middle}.experts.{expert}.{inner}")
    assert expert_in(name) == (experts, expert, inner)
    assert (experts_of(name), is_later_expert(name)) == (experts, expert > 0)
    assert in_any_expert(name) == f"{experts}.*.{inner}"


@pytest.mark.parametrize(
    "name", ["experts.w1", "a.experts.3", "a.experts.3x.w", "a.experts.٣.w", "experts.1234567890.w"]
)
def test_what_has_no_whole_number_is_no_expert(name):
    assert (expert_in(name), experts_of(name), is_later_expert(name)) == (None, None, False)


def test_shared_experts_are_numbered_and_not_routed():
    name = "mlp.shared_experts.1.up_proj"
    assert (expert_in(name).number, experts_of(name), is_later_expert(name)) == (1, None, False)


def test_the_outermost_layer_counts_and_a_glob_keeps_digits_inside_words():
    assert layer_in("layers.2.block.layers.5.w1") == ("layers", 2, "block.layers.5.w1")
    assert glob_of("layers.2.experts.10.fc1") == "layers.*.experts.*.fc1"
