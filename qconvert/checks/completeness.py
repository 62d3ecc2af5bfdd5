"""Whether a checkpoint holds all of the model that its config describes."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from qconvert.errors import Finding
from qconvert.models.model import Model
from qconvert.models.names import expert_in, is_routed, layer_in

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# For decoders with Llama's names: the config keys that give a matrix's rows and columns, and what comes with it.
PROJECTIONS = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), (None, "hidden_size")),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), ("intermediate_size", "hidden_size")),
    "self_attn.o_proj": ("hidden_size", None),
    "mlp.down_proj": ("hidden_size", "intermediate_size"),
}
# Architectures whose layers are all alike and all of those sizes.
UNIFORM_TYPES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("granite", "cohere", "olmo2", "phi3", "smollm3"),
)


def _missing(name: str, problem: str) -> Finding:
    return Finding("missing-tensor", name, problem, "A loader leaves it uninitialised", "Convert the model again")


def _first_gap(numbers: Collection[int]) -> int:
    return next(number for number in range(len(numbers) + 1) if number not in numbers)


def audit_experts(model: Model, against_config: bool) -> Iterator[Finding]:
    """Every expert of a layer has the same weights, and none is skipped."""
    layers: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in model.shapes:
        if expert := expert_in(name):
            layers[expert.parent][expert.number].add(expert.inner)
    declared = next(filter(None, map(model.count, EXPERT_COUNTS)), 0) if against_config and model.architecture else 0
    for parent in filter(is_routed, layers):
        held = layers[parent]
        expected = set().union(*held.values())
        gap = _first_gap(held)
        if gap < max(len(held), declared):
            yield _missing(f"{parent}.{gap}", "this expert is missing")
        for index, leaves in held.items():
            for leaf in sorted(expected - leaves):
                yield _missing(f"{parent}.{index}.{leaf}", "the layer's other experts have it, but this one does not")


def audit_decoder(model: Model) -> Iterator[Finding]:
    """Layers, their sizes and the two ends, for a file that is plainly meant to be a whole decoder."""
    shapes, signs = model.shapes, {"model.norm.weight", "model.layers.0.post_attention_layernorm.weight"}
    if not (model.is_plain_decoder and signs <= shapes.keys()):
        return
    layers: dict[int, set[str]] = defaultdict(set)
    for name in shapes:
        if (layer := layer_in(name)) and layer.parent == "model.layers" and layer.inner.endswith(".weight"):
            layers[layer.number].add(layer.inner.removesuffix(".weight"))
    gap = _first_gap(layers)
    if gap < (count := model.count("num_hidden_layers") or 0):
        yield _missing(f"model.layers.{gap}", f"the config has {count} layers, and this one is missing")
    if model.type not in UNIFORM_TYPES:
        return
    ends = {"model.embed_tokens.weight", "lm_head.weight"}
    generates = "ForCausalLM" in str(model.config.get("architectures"))
    untied = generates and model.config.get("tie_word_embeddings") is False
    for name in sorted(ends - shapes.keys()) if untied or not ends & shapes.keys() else ():
        yield _missing(name, "the model needs it")
    expected = set().union(*layers.values()) & PROJECTIONS.keys()
    for index, modules in layers.items():
        for module in sorted(expected):
            name = f"model.layers.{index}.{module}.weight"
            if module not in modules:
                yield _missing(name, "the other layers have it, but this one does not")
                continue
            for key, size in zip(PROJECTIONS[module], shapes[name], strict=False):
                if key and model.count(key) not in (None, size):
                    problem = f"its shape is {list(shapes[name])}, but the config's {key} is {model.count(key)}"
                    mend = "Correct the config, or convert the model again"
                    yield Finding("misfit-part", name, problem, "Loading fails", mend)
