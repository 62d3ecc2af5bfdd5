"""The tensors of a checkpoint, worked back from the model that vLLM builds. It runs in vLLM's Python.

Each parameter's possible names are offered to vLLM's loading code, the likeliest for a release first. The first that
fills it is kept, so the result is a checkpoint that vLLM takes. A release with other names gets the verdict "unknown".
"""

import inspect
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import product

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from qconvert.probe.flow import Flow
from qconvert.probe.loading import DTYPES, built_models, hollow_tensors, is_eagle_head, load
from tools.conformance.derived_config import completed, small_config
from tools.conformance.loader_control import launch_of

STORED_DTYPES = {getattr(torch, name): stored for stored, name in DTYPES.items()}
# The members that a fused layer may have, besides those that the model lists.
MEMBERS = {
    "qkv_proj": [["q_proj", "k_proj", "v_proj"]],
    "gate_up_proj": [["gate_proj", "up_proj"], ["w1", "w3"]],
    "fused_qkv_a_proj": [["q_a_proj", "kv_a_proj_with_mqa"]],
    "fused_wqa_wkv": [["wq_a", "wkv"]],
    "fused_wkv_wgate": [["wkv", "wgate"]],
    "conv1d": [["q_conv1d", "k_conv1d", "v_conv1d"]],
    "wk_weights_proj": [["wk", "weights_proj"]],
}
# Where releases keep a draft layer. `{0}` is its number among the draft layers, and `{1}` that plus the model's depth.
DRAFT_BLOCKS = (
    *("model.layers.{1}.", "model.language_model.layers.{1}.", "language_model.model.layers.{1}."),
    *("mtp.layers.{0}.", "model.mtp.layers.{0}.", "model.mtp_layers.{0}.", "model.mtp_block.{0}.", "mtp.{0}."),
    *("language_model.model.mtp.layers.{0}.", "language_model.mtp.layers.{0}."),
)
DRAFT_TOPS = ("mtp.", "model.mtp.", "language_model.model.mtp.", "mtp.{0}.", "model.layers.{1}.")
STACKED_ROW = re.compile(r'\(\s*"[\w.]*?(\w+)\.?",\s*"[\w.]*?(\w+)\.?",\s*(?:\d|"\w+")\s*,?\s*\)')
NUMBERED = re.compile(r"^.*?\.(\d+)\.")


def _undone(mapper, name):
    """Yields the names that a mapper's plain rules would turn into this one, the most changed first."""
    names = [name]
    for old, new in mapper.orig_to_new_suffix.items():
        names = [each.removesuffix(new) + old for each in names if new and each.endswith(new)] + names
    for old, new in reversed(mapper.orig_to_new_prefix.items()):
        names = [old + each.removeprefix(new) for each in names if new is not None and each.startswith(new)] + names
    for old, new in mapper.orig_to_new_substr.items():
        whole_words = re.compile(re.escape(new or "") + r"(?!(?<=\w)\w)")
        names = [whole_words.sub(old, each, 1) for each in names if new and whole_words.search(each)] + names
    plain = mapper.get_rename_mapper()
    return [each for each in dict.fromkeys(names) if each == name or plain.map_name(each) == name]


def _spellings(model, name):
    """Returns the names that the model's mappers, from the innermost outward, would turn into this one."""
    words = name.split(".")
    names = [name]
    for depth in reversed(range(len(words))):
        front = "".join(f"{word}." for word in words[:depth])
        with suppress(AttributeError):
            mapper = model.get_submodule(front[:-1]).hf_to_vllm_mapper
            names = [front + tail for each in names for tail in _undone(mapper, each.removeprefix(front))]
    return list(dict.fromkeys(names))


@cache
def _members_in_code(module_name):
    """Returns the members of each fused layer, as a module's own `load_weights` lists them."""
    members = defaultdict(dict)
    for fused, member in STACKED_ROW.findall(inspect.getsource(sys.modules[module_name])):
        members[fused][member] = None
    return {fused: list(own) for fused, own in members.items()}


def _member_lists(model, leaf):
    has_fused_qkv = getattr(getattr(model, "config", None), "attention_projection_layout", "") == "fused_qkv"
    if leaf == "in_proj" or (leaf == "qkv_proj" and has_fused_qkv):  # releases hold these whole
        return []
    lists = []
    for module in model.modules():
        lists.append(getattr(module, "packed_modules_mapping", {}).get(leaf))
        stacked = getattr(getattr(module, "hf_to_vllm_mapper", None), "orig_to_new_stacked", {})
        olds = [old for old, (new, _) in stacked.items() if new.strip(".").rpartition(".")[2] == leaf]
        lists.append([old.strip(".").rpartition(".")[2] for old in olds])
        lists.append(_members_in_code(type(module).__module__).get(leaf))
    return [members for members in [*lists, *MEMBERS.get(leaf, [])] if members]


def _forms(model, name, parameter):
    """Yields each way in which a checkpoint may hold a parameter: shapes, by vLLM's names for them."""
    module, _, last = name.rpartition(".")
    layer = model.get_submodule(module)
    shape = list(parameter.shape)
    if isinstance(layer, RoutedExperts) and last.startswith(("w13_", "w2_")):
        yield from _expert_forms(layer, module.removesuffix(".routed_experts"), last, shape)
        return
    if isinstance(layer, VocabParallelEmbedding):
        shape[0] = layer.org_vocab_size
    parent, _, leaf = module.rpartition(".")
    for members in _member_lists(model, leaf):
        sizes = getattr(layer, "output_sizes", [])
        sizes = sizes if len(sizes) > 1 else [shape[0] // len(members)] * len(members)
        surplus = max(len(sizes) - len(members), 0)  # the first member may hold several parts
        heights = [sum(sizes[: surplus + 1]), *sizes[surplus + 1 :]]
        yield {f"{parent}.{member}.{last}": [rows, *shape[1:]] for member, rows in zip(members, heights, strict=False)}
    yield {name: shape}
    yield {name.replace(".routed_experts", ""): shape}


def _expert_forms(layer, experts, last, shape):
    count, rows, *columns = shape
    kind = last.partition("_")[2]
    is_gated = layer.moe_config.is_act_and_mul
    own_names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
    for gate, up, down in (own_names, ("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")):
        members = [down] if last.startswith("w2") else [gate, up][: 1 + is_gated]
        each = [rows // len(members), *columns]
        yield {f"{experts}.{number}.{member}.{kind}": each for number, member in product(range(count), members)}
        yield {f"{experts.removesuffix('.experts')}.{member}.{kind}": [count, *each] for member in members}
    yield {f"{experts}.{'down_proj' if last.startswith('w2') else 'gate_up_proj'}": shape}
    yield {f"{experts}.{last}": shape}


def _in_draft(name, depth):
    """Returns the names that a draft model's parameter may have among its target's."""
    numbered = NUMBERED.match(name)
    if not numbered:
        return [top.format(0, depth) + name.removeprefix("model.") for top in DRAFT_TOPS]
    number = int(numbered[1]) % depth
    inner = name[numbered.end() :]
    tails = dict.fromkeys([inner.removeprefix("mtp_block."), inner])
    return [block.format(number, number + depth) + tail for tail in tails for block in DRAFT_BLOCKS]


class _Deriver:
    """Finds the tensors that fill one model."""

    def __init__(self, server, models, renames, target_depth):
        self.server = server
        self.model = models[-1]
        self.target = models[0] if target_depth else None
        self.renames = renames  # from vLLM's names to a release's, where its code and not a mapper undoes them
        self.target_depth = target_depth  # None unless these are draft layers in their target's checkpoint

    def tensors(self, taken):
        """Returns the outline of the tensors that are needed beside those `taken`."""
        found = {}
        given, _ = self._given(self.model, taken)
        for name, parameter in self.model.named_parameters():
            if not parameter.numel() or (given.reaching(parameter) and not self._is_own_copy(name)):
                continue
            offers = (offer for offer in self._offers(name, parameter) if not offer.keys() & taken.keys())
            found |= next((offer for offer in offers if self._fills(offer, parameter)), {})
        return found

    def _is_own_copy(self, name):
        return self.target_depth and "shared_head" in name

    def _offers(self, name, parameter):
        dtype = STORED_DTYPES[parameter.dtype]
        for form in _forms(self.model, name, parameter):
            for names in zip(*map(self._names_for, form), strict=False):
                yield {each: [dtype, shape] for each, shape in zip(names, form.values(), strict=True)}

    def _names_for(self, name):
        names = _spellings(self.model, name)
        if self.target_depth:
            names = [each for spelling in names for each in _in_draft(spelling, self.target_depth)]
        renamed = name
        for old, new in self.renames.items():
            renamed = re.sub(old, new, renamed)
        return [renamed, *names] if renamed != name else names

    def _fills(self, offer, parameter):
        flow, _ = self._given(self.model, offer)
        if not offer.keys() <= set(flow.reaching(parameter)):
            return False
        return self.target is None or self._given(self.target, offer)[1] == self._given(self.target, {})[1]

    def _given(self, model, outline):
        """Returns where a model puts these tensors, and what it then raises, as it may for want of the others."""
        weights = hollow_tensors(outline)
        with Flow(weights) as flow:
            try:
                self.server.load(model, weights.items())
            except Exception as error:
                return flow, str(error)
        return flow, None


def derive(loader, name, changes, renames, base):
    """Returns the outline of a small source. With the outline of a `base`, it is that one with draft layers."""
    config = base["config"] if base else small_config(name, changes)
    if base:
        section = config.get("text_config", config)
        section |= changes
    with tempfile.TemporaryDirectory() as folder:

        def launch():
            plain = launch_of(folder)
            return launch_of(folder, with_draft=bool(base) or is_eagle_head(plain))

        def build():
            with loader.serving(launch()) as server:
                list(built_models(server, launch(), is_hollow=True))

        config = completed(config, folder, build)
        tensors = dict(base["tensors"]) if base else {}
        with loader.serving(launch()) as server:
            models = [model for model, _ in built_models(server, launch(), is_hollow=True)]
            depth = server.config.model_config.hf_text_config.num_hidden_layers if base else None
            tensors |= _Deriver(server, models, renames, depth).tensors(tensors)
        with loader.serving(launch()) as server:  # all of them together, in a fresh model
            for model, is_draft in built_models(server, launch(), is_hollow=True):
                load(server, model, hollow_tensors(tensors), is_draft)
    return {"config": config, "tensors": tensors}
