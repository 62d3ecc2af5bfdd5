"""The conversions that each source goes through. A case is written as its flags, such as `nvfp4 layout=modelopt`.

`for=ENGINE` asks for the form that `target=ENGINE` does, but converts whatever the verdict is.
"""

import hashlib
import json
import random
import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

import qconvert
from qconvert.engines import ENGINES, demands
from qconvert.engines.registry import TARGETED_LAYOUTS
from qconvert.errors import InputError
from qconvert.inputs.calibration_file import Calibration, write_calibration
from qconvert.layouts.registry import WRITERS
from qconvert.models import roles
from qconvert.models.names import experts_of
from qconvert.models.roles import BY_DEFAULT, OPTIONAL, Role
from qconvert.pipeline import read
from qconvert.plan.quantize.layout_choice import choose_layout
from qconvert.plan.quantize.like_template import unsharded_like
from qconvert.plan.reading_back import read_back
from qconvert.plan.recipe import make_recipe
from qconvert.plan.request import Request
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import SCHEMES
from tools.conformance.headers import write_hollow
from tools.conformance.makers import DRAFT
from tools.conformance.roster import COMMON, OTHER_SHAPES_NAMES, REFERENCES, is_held_out, is_tried_in
from tools.conformance.vendors import VENDORS

VLLM_LAYERS = ENGINES["vllm"].known.layers
CORE = ("fp8-tensor", "fp8-token", "fp8-block128", "int8-row", "int4-group128", "nvfp4")
TARGETED = ("fp8-token", "fp8-block128", "int4-group128", "nvfp4")
CT = "layout=compressed-tensors"
MAIN = (
    *(f"{scheme} {CT}" for scheme in (*CORE, "mxfp4", "mxfp8") if scheme != "int8-row"),
    f"int8-row {CT} activations=dynamic",
    "fp8-block128 layout=fp8",
    "fp8-tensor layout=modelopt activations=static",
    "nvfp4 layout=modelopt",
)
# The forms in which draft models are tried, and those in which every architecture is over two GPUs.
FEW = (f"fp8-token {CT}", f"int4-group128 {CT}", f"nvfp4 {CT}", "fp8-block128 layout=fp8", "nvfp4 layout=modelopt")
SPLIT = (f"fp8-token {CT}", f"int4-group128 {CT}", "fp8-block128 layout=fp8", "nvfp4 layout=modelopt")
MINISTRAL = tuple(f"fp8-tensor layout=fp8 activations={kind}" for kind in ("dynamic", "static"))
CONV1D = tuple(f"{scheme} {CT} for=transformers" for scheme in ("fp8-token", "int8-row"))
CONV1D += ("fp8-block128 layout=fp8 for=transformers",)
# Forms that matter for one architecture: as it is released, or as a verdict advises.
OWN_CASES = {
    **dict.fromkeys(("Mistral3ForConditionalGeneration", "Ministral3ForCausalLM"), MINISTRAL),
    **dict.fromkeys(("GPT2LMHeadModel", "GPT2ForSequenceClassification", "OpenAIGPTLMHeadModel"), CONV1D),
    "KimiK3ForConditionalGeneration": (f"mxfp4 {CT} ranks=2",),
    "params.json": tuple(f"{case} skip=*.wq" for case in MAIN),
}
# Each rounding's relative error, with room for the worst band of rows.
ERRORS = {"e4m3": 0.045, "int8": 0.045, "e5m2": 0.09, "int4": 0.2, "e2m1": 0.2}
# GPTQ moves weights further to keep their outputs nearer.
GPTQ_TOKENS, GPTQ_ROOM = 1024, 2
GPTQ = (f"fp8-token {CT}", "int4-group32-asym", f"nvfp4 {CT} activations=static", "nvfp4 layout=modelopt")


@dataclass
class Subject:
    """One source, opened for planning."""

    name: str
    outline: dict
    folder: Path
    scratch: Path

    def __post_init__(self):
        (self.opened,) = read(self.folder, {})
        self.roles = {name: self.opened.model.role(name) for name in self.opened.reading.weights}
        usual = [name for name, role in self.roles.items() if role in BY_DEFAULT]
        self.blocks = sorted({found[0] for name in usual if (found := re.match(r".*?\.\d+(?=\.)", name))})
        self.leaves = sorted({name.split(".")[-2] for name in usual if self.roles[name] is Role.LINEAR})
        self.has_experts = any(".experts." in name for name in usual)
        attention = (re.match(r"(.*)\.(?:q|k|qkv)_proj\.weight$", name) for name in usual)
        self.cache = {found[1]: ([8.0], [4.0]) for found in attention if found}

    def _template(self, vendor):
        return write_hollow(VENDORS[vendor][0](self.outline), self.scratch / f"like-{vendor}")

    def planned(self, case):
        """The plan, and how it reads back. Raises InputError if it is refused whatever the engines say."""
        options = options_of(case)
        request = Request(
            make_recipe(options.get("scheme"), options.get("skip", ()), options.get("set")),
            ScaleRule(),
            options.get("layout"),
            activations=options.get("activations"),
            calibration=Calibration("", "", {}, {}, dict.fromkeys(self.cache, (8.0, 4.0))),
            kv_cache="kv_cache" in options,
            targets=options.get("target") or options.get("for", ()),
            tensor_parallel=options.get("tensor_parallel", 1),
        )
        if "like" in options:
            plan = unsharded_like(self.opened, read(self._template(options["like"]), {})[0], request)
        else:
            plan = choose_layout(self.opened, request)
        return plan, read_back(self.opened, plan, request.tensor_parallel)

    def convert(self, source, case, plan, output):
        """Returns what an engine's check needs: the folder, the limit of its error, and whether inputs have scales."""
        options, targets = options_of(case), [op.target for op in plan.operations if op.target.scheme]
        static = any(target.activations == "static" for target in targets)
        limit = max(ERRORS[target.scheme.element.name] for target in targets)
        if options.get("method") == "gptq":
            options["tokens"], limit = GPTQ_TOKENS, limit * GPTQ_ROOM
        elif static or "kv_cache" in options:
            vectors = {target.module: (np.ones(target.geometry[2]), np.full(1, 8.0)) for target in targets}
            write_calibration(calibration := self.scratch / "calibration.safetensors", vectors, {}, self.cache)
            options["calibration"] = calibration
        options |= {"like": self._template(options["like"])} if "like" in options else {}
        with _favouring(options.pop("for", None)):
            record = qconvert.quantize(source, output=output, device="cpu", threads=1, transform="none", **options)
        if not record["passed"]:
            raise InputError(f"{self.name} {case} fails qconvert's own checks: {record['findings'][0]['problem']}.")
        return str(output), limit, static


def _favouring(engines):
    """Has Conv1D layers written in the form for these engines, though they are no targets."""
    if not engines:
        return nullcontext()
    form_for = demands.conv1d_form
    return mock.patch.object(demands, "conv1d_form", lambda layout, _: form_for(layout, engines))


def options_of(case):
    options = {}
    for word in case.split():
        key, _, value = word.rpartition("=")
        if key == "set":
            options["set"] = dict(rule.split(":") for rule in value.split(","))
        elif key in ("skip", "target", "for"):
            options[key] = value.split(",")
        else:
            options[{"": "scheme", "ranks": "tensor_parallel"}.get(key, key)] = int(value) if key == "ranks" else value
    return options


def fingerprint(subject, plan, case):
    """Of all that an engine sees, but for the values, and of the method that chose those."""
    tensors = sorted(tensor for op in plan.operations for tensor in op.target.tensors)
    seen = [
        subject.name,
        plan.described_config,
        plan.whole.documents,
        tensors,
        options_of(case).get("tensor_parallel"),
    ]
    seen += [method] if (method := options_of(case).get("method")) else []
    return hashlib.sha256(json.dumps(seen, sort_keys=True).encode()).hexdigest()[:8]


def measuring(subject):
    """The cases that the product's tables are made from."""
    if subject.name in OTHER_SHAPES_NAMES:
        return
    if subject.name.endswith(DRAFT):
        for case in (*FEW, "fp8-tensor layout=modelopt activations=static"):
            yield from (case, _with_draft_quantized(subject, case))
        return
    yield from MAIN
    if subject.name in COMMON and subject.cache and not subject.opened.model.config.get("is_encoder_decoder"):
        yield from (f"{case} kv_cache=fp8" for case in (f"fp8-token {CT}", "nvfp4 layout=modelopt"))
    yield from (f"like={vendor}" for vendor, (_, sources) in VENDORS.items() if subject.name in sources)
    yield from OWN_CASES.get(subject.name, ())
    if VLLM_LAYERS.architecture(subject.opened.model.class_name):
        yield from (f"{case} ranks=2" for case in (MAIN if subject.name in COMMON else SPLIT))
    if subject.blocks:
        first, last = subject.blocks[0], subject.blocks[-1]
        yield f"fp8-token {CT} skip={first}"
        yield from (f"{case} skip={last}" for case in (f"int4-group128 {CT}", "fp8-block128 layout=fp8", MAIN[-1]))
        yield f"nvfp4 {CT} set={first}:fp8-token"
        yield f"int4-group128 {CT} set={last}:int8-group128"
        yield f"nvfp4 layout=modelopt activations=static set={last}:fp8-tensor"
    if subject.has_experts:
        yield "fp8-group128 layout=fp8"
        yield from (f"{scheme} {CT} skip=*.experts" for scheme in ("fp8-token", "nvfp4"))
    for wanted in ({Role.HEAD}, OPTIONAL - {Role.HEAD, Role.DRAFT}):
        if rules := ",".join(f"{pattern}:fp8-token" for pattern in _quantizable(subject, wanted)):
            yield f"fp8-token {CT} set={rules}"
    for layout in TARGETED_LAYOUTS if subject.name in REFERENCES.values() else ():
        for scheme in SCHEMES:
            yield from (f"{scheme} layout={layout} activations={kind}" for kind in ("none", "dynamic", "static"))


def _with_draft_quantized(subject, case):
    """Returns the case with the draft layers in its scheme too, but for those that an engine never quantizes."""
    model = subject.opened.model
    modules = [name.removesuffix(".weight") for name, role in subject.roles.items() if role is Role.DRAFT]
    patterns = set()
    for module in modules:
        in_sglang = ENGINES["sglang"].known.layers.layer(model, module)
        is_spared = roles.SENSITIVE.search(module) or (in_sglang and in_sglang.prefix is None)
        if ENGINES["vllm"].can_quantize(model, module) and not is_spared:
            patterns.add(experts_of(module) or module)
    scheme = case.split()[0]
    return f"{case} set={','.join(f'{pattern}:{scheme}' for pattern in sorted(patterns))}"


def _quantizable(subject, wanted):
    model = subject.opened.model
    modules = (name.removesuffix(".weight") for name, role in subject.roles.items() if role in wanted)
    built = (module for module in modules if ENGINES["vllm"].can_quantize(model, module))
    return sorted({re.sub(r"\.\d+\.", ".*.", module) for module in built})


def checking(subject):
    """Cases that no table is made from, so that they test what the product infers."""
    is_common, has_other_shape = subject.name in COMMON, subject.name in OTHER_SHAPES_NAMES
    if not (is_common or has_other_shape or is_held_out(subject.name) or is_tried_in("sglang", subject.name)):
        return
    yield from SCHEMES if subject.name in REFERENCES.values() else CORE
    if is_common:
        yield from (f"{scheme} target=vllm" for scheme in CORE)
    if is_tried_in("sglang", subject.name) and not has_other_shape:
        for targets in ("sglang", "vllm,sglang"):
            yield from (f"{scheme} target={targets}" for scheme in TARGETED)
    if subject.name.endswith(DRAFT):
        yield from (_with_draft_quantized(subject, scheme) for scheme in ("fp8-tensor", "int8-group128"))
    if subject.name == "GptOssForCausalLM":
        yield "mxfp4"
    if subject.name in REFERENCES.values():
        yield from (f"{case} method=gptq" for case in GPTQ)
    if has_other_shape:
        yield from (f"{case} ranks=2" for case in MAIN)
        yield from (*MAIN, "int4-group32", "int4-group64", "int8-row activations=none", "fp8-block128 layout=modelopt")
        yield "fp8-token skip=*.0.*"  # which names the first layer, and the first expert of every layer
        yield from (f"{scheme} skip={subject.blocks[-1]}" for scheme in ("fp8-token", "nvfp4 layout=modelopt"))
    chance = random.Random(subject.name)
    for _ in range(3):
        layout = chance.choice(("", CT, CT, "layout=fp8", "layout=modelopt"))
        writer = WRITERS[layout.partition("=")[2] or "compressed-tensors"]
        schemes = [name for name, scheme in SCHEMES.items() if not writer.cannot_hold([scheme]) and "e5m2" not in name]
        pattern = chance.choice([*subject.blocks, *(f"*.{leaf}" for leaf in subject.leaves)] or ["*"])
        change = chance.choice(("", f"skip={pattern}", f"set={pattern}:{chance.choice(schemes)}"))
        yield " ".join(filter(None, (chance.choice(schemes), layout, change)))
