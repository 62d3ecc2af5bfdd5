"""The conformance run for mlx-lm, diffusers, and transformers with torchao, which all run in this process.

    python -m tools.conformance.others [mlx] [diffusers] [torchao] [--again] [--only NAME]...

Each source's results are kept in the work folder, so a run that is stopped carries on where it was.
"""

import argparse
import json
import pkgutil
import shutil
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import qconvert
from qconvert.engines import conformance
from qconvert.engines.conformance import History, Run, Signature, StorageForm
from qconvert.engines.deployment import Deployment
from qconvert.engines.diffusers import rules as diffusers_rules
from qconvert.engines.mlx import rules as mlx_rules
from qconvert.engines.transformers import evidence as in_transformers
from qconvert.errors import InputError
from qconvert.layouts.mlx import names as mlx_names
from qconvert.layouts.mlx.config_keys import additions
from qconvert.models import layer_table
from qconvert.models.model import Model
from qconvert.models.stacks import Stacking
from qconvert.pipeline import read
from qconvert.plan import expert_views
from tools.conformance.engine_tables import forget_tables, write_histories
from tools.conformance.roster import OTHER_SHAPES_NAMES, roster
from tools.conformance.sources import Source, save_source

PACKAGES = {"mlx": "mlx-lm", "diffusers": "diffusers", "torchao": "torchao"}
TORCHAO = [{"scheme": scheme} for scheme in ("fp8-token", "int8-row", "fp8-tensor", "int8-group128")]
TORCHAO += [{"scheme": "fp8-token", "activations": "dynamic"}]
EIGHT_BITS = {"scheme": "int8-group32-affine", "layout": "mlx"}
FOR_MLX = [{"scheme": scheme, "layout": "mlx"} for scheme in ("int4-group64", "mxfp4", "mxfp8", "nvfp4")]
FOR_MLX += [{"scheme": "int3-group32-affine", "layout": "mlx", "set": {"*.1.*": "int6-group32-affine"}}]
FOR_MLX += [{"scheme": "int4-group32", "layout": "mlx", "skip": ["*.0.*"]}]
NOT_FOR_MLX = [{"scheme": scheme} for scheme in ("fp8-token", "int8-row", "int4-group32", "int4-group128", "nvfp4")]
NOT_FOR_MLX += [{"scheme": "mxfp4"}, {"scheme": "fp8-block128"}, {"scheme": "fp8-block128", "layout": "fp8"}]
TEXT_ENCODERS = ("CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel", "UMT5EncoderModel")
# By model type: keys that released configs have and transformers does not write, and sizes that mlx-lm assumes.
RELEASED = {
    **{name: {"sliding_window_pattern": 2} for name in ("cohere2", "gemma3_text")},
    **{name: {"full_attention_interval": 2} for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 1}},
    "gpt2": {"n_ctx": 512},
    "gemma4_text": {"global_head_dim": 128},
    "glm_moe_dsa": {"moe_layer_freq": 1},
    "qwen3_vl_moe_text": {"tie_word_embeddings": False},
    "lfm2": {"full_attn_idxs": [1]},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 32},
}
FOUR_LAYERS = {"num_hidden_layers": 4, "moe_layers": [1, 3], "layer_types": None, "no_rope_layers": None}
SIZES = {
    "GPTNeoXForCausalLM": {"intermediate_size": 1024},
    "GPT2LMHeadModel": {"n_inner": 1024},
    "GPTJForCausalLM": {"n_inner": 1024},
    "PhiMoEForCausalLM": {"attention_bias": True, "lm_head_bias": True},
    "Llama4ForConditionalGeneration": {"text_config": FOUR_LAYERS},
    "Mistral3ForConditionalGeneration": {"tie_word_embeddings": False},
}
RESULTS = {"mlx": mlx_rules.RESULTS, "diffusers": diffusers_rules.RESULTS, "torchao": in_transformers.TORCHAO_RESULTS}
TWIN_LIMIT, SOURCE_LIMIT, WEIGHT_LIMIT = 0.03, 0.25, 0.06


def _problem(attempt):
    try:
        with redirect_stdout(sys.stderr):
            attempt()
    except (Exception, SystemExit) as error:
        return " ".join(f"{type(error).__name__}: {error}".removeprefix("NotLoadedError: ").split())[:100].rstrip(". ")
    return ""


def _tried(engine, source, options, check, **more):
    """The output's signature, and its problem or "". None if qconvert writes no such output."""
    output = source.with_name("output")
    try:
        record = qconvert.quantize(source, output=output, overwrite=True, threads=1, **options, **more)
    except InputError:
        return None
    if not record["passed"]:
        return print(options, record["findings"][0], flush=True)
    opened = read(output, {})[0]
    deployment = Deployment(opened.reading, opened.model)
    signature = (in_transformers if engine == "torchao" else conformance).signature_of(deployment)
    return [signature.layout, signature.skips, sorted(signature.forms), _problem(partial(check, output))]


def _write_names(rows):
    lines = [f"{name}\t{json.dumps(row, separators=(',', ':'))}" for name, row in sorted(rows.items())]
    heading = f"# Written by `make engines` with mlx-lm {version('mlx-lm')}."
    mlx_names.TABLE.write_text("\n".join([heading, *lines]) + "\n")
    forget_tables()


def _mlx_types():
    from mlx_lm import models, utils

    return sorted({*(each.name for each in pkgutil.iter_modules(models.__path__)), *utils.MODEL_REMAPPING})


def _as_released(folder):
    """Where mlx-lm takes only the makers' own form: config keys that transformers omits, and Qwen's stacked experts."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if config["model_type"] in ("gemma3", "gemma4"):
        config["vocab_size"] = config["text_config"]["vocab_size"]
    level = config.get("text_config", config)
    level |= RELEASED.get(level["model_type"], {})
    (folder / "config.json").write_text(json.dumps(config))
    if config["model_type"] == "gpt2":  # its releases hold the base model
        bare = {name.removeprefix("transformer."): each.clone() for name, each in tensors.items()}
        save_file(bare, folder / "model.safetensors", {"format": "pt"})
    if config["model_type"] == "qwen3_5_moe":
        for name, stack in expert_views.stacks(read(folder, {})[0].reading.weights, Stacking.PLAIN).items():
            tensors[name] = torch.stack([torch.cat([tensors.pop(w.name) for w in each]) for each in stack.members])
        save_file(
            {name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
        )


def save_for_mlx(source, folder):
    save_source(replace(source, changes=source.changes | SIZES.get(source.name, {})), folder)
    _as_released(folder)


def _in_mlx(source, folder):
    from tools.conformance import mlx_probe

    if getattr(transformers, source.model_class).config_class.model_type not in _mlx_types():
        return None
    save_for_mlx(source, folder)
    config, control = json.loads((folder / "config.json").read_text()), folder.with_name("control")
    name, keys = config["model_type"], mlx_probe.config_keys(config)
    known = {each: json.loads(row) for each, row in layer_table.rows_of(mlx_names.TABLE).items()}
    try:  # the unquantized model runs with the config that our outputs get
        _write_names(known | {name: {"tensors": {}, "stacks": "", "rearranges": False} | keys})
        shutil.copytree(folder, control)
        (control / "config.json").write_text(json.dumps(config | additions(Model(config, {}))))
        mlx_probe.logits_of(control)
        names = mlx_probe.survey(control) | mlx_probe.config_keys(json.loads((control / "config.json").read_text()))
    finally:
        _write_names(known)
    earlier = known.get(name, names)  # a variant adds the layers that the first lacks
    names |= {key: names[key] or earlier[key] for key in ("stacks", "rearranges")}
    names["tensors"] = earlier["tensors"] | names["tensors"]

    def check(output):
        twin = folder.with_name("twin")
        if not (record := qconvert.dequantize(output, dtype="float32", output=twin, overwrite=True))["passed"]:
            raise ValueError("it is not decoded: {subject}: {problem}".format(**record["findings"][0]))
        is_close = read(output, {})[0].reading.weights.quantized[0].scheme_name == EIGHT_BITS["scheme"]
        limits = [(twin, TWIN_LIMIT), *[(control, SOURCE_LIMIT)] * is_close]
        if not all(mlx_probe.distance(output, other) <= limit for other, limit in limits):
            raise ValueError("it loads, and computes with other weights")

    # It takes quantized experts as its own stacks, or else one by one, or not at all.
    for stacks in (*dict.fromkeys((names["stacks"], "")), names["stacks"]):
        _write_names(known | {name: names | {"stacks": stacks}})
        if not (first := _tried("mlx", folder, EIGHT_BITS, check)) or not first[-1]:
            break
    if problem := _problem(partial(_read_theirs, control, check)):
        print(f"mlx-lm's own conversion is misread: {problem}", flush=True)
    return name, [first, *(_tried("mlx", folder, case, check) for case in (*FOR_MLX, *NOT_FOR_MLX))]


def _read_theirs(source, check):
    from tools.conformance import mlx_probe

    theirs = mlx_probe.convert(source, source.with_name("theirs"))
    for finding in qconvert.verify(theirs, source, threads=1)["findings"]:
        if finding["severity"] == "error":
            raise ValueError(f"{finding['subject']}: {finding['problem']}")
    check(theirs)


def _with_torchao(source, folder):
    from tools.conformance.transformers_probe import Control

    save_source(source, folder)
    check = partial(Control(folder, 1).check, limit=WEIGHT_LIMIT, static=False)
    return read(folder, {})[0].model.type, [_tried("torchao", folder, c, check, layout="torchao") for c in TORCHAO]


def _in_diffusers(name, folder):
    from tools.conformance import diffusers_probe

    diffusers_probe.small_denoiser(name).save_pretrained(folder)
    check = partial(diffusers_probe.check_weights, name, folder, limit=WEIGHT_LIMIT)
    return name, [_tried("diffusers", folder, case, check, layout="torchao") for case in TORCHAO]


def sources_of(engine):
    if engine == "diffusers":
        from tools.conformance.diffusers_probe import denoiser_classes

        return {name: name for name in denoiser_classes()}
    sources = [*roster([]), *(map(Source, TEXT_ENCODERS) if engine == "torchao" else ())]
    return {
        each.name: each
        for each in sources
        if not each.is_derived and each.name not in (*OTHER_SHAPES_NAMES, "params.json")
    }


def measure(engine, work, again, only):
    run = {"mlx": _in_mlx, "torchao": _with_torchao, "diffusers": _in_diffusers}[engine]
    kept, scratch = work / f"{engine}-{version(PACKAGES[engine])}", work / f"{engine}-scratch"
    kept.mkdir(parents=True, exist_ok=True)
    for name, source in sources_of(engine).items():
        if (only and name not in only) or ((kept / name).exists() and not again):
            continue
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        found = []
        problem = _problem(lambda: found.append(run(source, scratch / "source")))  # noqa: B023
        (kept / name).write_text(json.dumps(found[0] if found else None))
        if problem or found[0]:
            marks = found and "".join("-" if each is None else "n" if each[-1] else "y" for each in found[0][1])
            print(engine, name, marks or f"does not run unquantized ({problem})", flush=True)


def write_table(work):
    for engine, package in PACKAGES.items():
        short = ".".join(version(package).split(".")[:2])
        histories = {}
        for name, problems in _problems(engine, work / f"{engine}-{version(package)}").items():
            runs = [Run(signature, [short] if problem else [], problem) for signature, problem in problems.items()]
            histories[name] = History([short], runs)
        further_rows = [f"{mlx_rules.MODEL_TYPES}\t{' '.join(_mlx_types())}"] if engine == "mlx" else []
        write_histories(RESULTS[engine], short, histories, further_rows)
        loads = [not run.fails_at for history in histories.values() for run in history.runs]
        print(f"{engine}: {len(histories)} architectures, {len(loads)} forms, of which {sum(loads)} load")


def _problems(engine, folder):
    """Returns the problem of each run in a folder, or "" if it loaded, by architecture and signature."""
    by_architecture = {}
    for file in sorted(folder.iterdir()):
        name, runs = json.loads(file.read_text()) or (None, ())
        for layout, skips, forms, problem in filter(None, runs):
            signature = Signature(layout, frozenset(StorageForm(*form) for form in forms), bool(skips))
            if engine == "mlx" and layout != "mlx":
                problem = problem[:1]  # no verdict quotes why another layout fails there
            problems = by_architecture.setdefault(name, {})
            problems[signature] = problems.get(signature) or problem
    return by_architecture


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", nargs="*", default=PACKAGES, help="by default, all three")
    parser.add_argument("--only", action="append", help="a source; the others keep their results")
    parser.add_argument("--again", action="store_true", help="also repeat what has a result")
    parser.add_argument("--work", type=Path, default=Path(".engines"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for engine in arguments.engines:
        measure(engine, arguments.work.resolve(), arguments.again, arguments.only)
    if all((arguments.work / f"{engine}-{version(package)}").exists() for engine, package in PACKAGES.items()):
        write_table(arguments.work)


if __name__ == "__main__":
    main()
