import pytest

from qconvert.engines.fused_sets import scale_set, scheme_set
from qconvert.models.fusion import FUSED_SETS
from qconvert.models.model import Model

UNKNOWN = Model({}, {})


def test_no_layer_is_in_two_sets():
    members = [member for members in FUSED_SETS for member in members]
    assert len(members) == len(set(members))


@pytest.mark.parametrize(
    ("one", "other", "share_scale", "share_scheme"),
    [
        ("l.0.attn.q_proj", "l.0.attn.v_proj", True, True),
        ("l.0.attention.self.query", "l.0.attention.self.value", True, True),
        ("l.0.attn.q_proj", "l.1.attn.q_proj", False, False),
        ("l.0.attn.q_proj", "l.0.attn.o_proj", False, False),
        ("l.0.experts.3.w1", "l.0.experts.3.w3", True, True),
        ("l.0.experts.3.w1", "l.0.experts.4.w2", False, True),
        ("l.0.experts.3.up_proj", "l.0.shared_experts.up_proj", False, False),
    ],
)
def test_fused_layers_share_a_scale_and_a_layers_experts_a_scheme(one, other, share_scale, share_scheme):
    assert (scale_set(UNKNOWN, one) == scale_set(UNKNOWN, other)) == share_scale
    assert (scheme_set(UNKNOWN, one) == scheme_set(UNKNOWN, other)) == share_scheme
