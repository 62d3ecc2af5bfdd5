"""What diffusers loads. A pipeline's text encoders are transformers' to load."""

from dataclasses import replace
from pathlib import Path

from qconvert.engines.conformance import history_of, signature_of, version_of
from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import COMFYUI, CT, EVERY, FP8, MODELOPT, TORCHAO, Rules, Verdict
from qconvert.engines.ladder import UNQUANTIZED, Ladder
from qconvert.engines.shared_rules import DEPARTS
from qconvert.engines.transformers.engine import Transformers
from qconvert.layouts.registry import DENSE
from qconvert.layouts.stamp import read_stamp

NAME = "diffusers"
RESULTS = Path(__file__).with_name("results.tsv")
RAN = f"ran with diffusers {version_of(RESULTS)}"
READ = f"read in diffusers {version_of(RESULTS)}"
LADDER = Ladder(NAME, RAN, advice="use --layout torchao, and then verify --run diffusers")

MODEL_RULES = Rules[Deployment]()


def support(deployment: Deployment) -> Verdict:
    """Returns what runs have shown of checkpoints like this one."""
    model = deployment.model
    if not model.is_diffusers:
        if deployment.in_pipeline:
            return replace(Transformers().verdict(deployment), engine=NAME)
        return Verdict(NAME, False, "It runs only diffusion models, from folders of its own.", READ)
    if deployment.layout == DENSE:
        return LADDER.loads(UNQUANTIZED)
    history = history_of(RESULTS, str(model.config["_class_name"]))
    return LADDER.objection(history, signature_of(deployment)) or LADDER.loads(_how_it_loads(deployment))


def _how_it_loads(deployment: Deployment) -> str:
    """Names the dtype: diffusers makes a torchao model BF16 unless told otherwise, and cannot cast an FP8 weight."""
    dtype = read_stamp(deployment.reader.catalog.metadata, "").dtype if deployment.reader else ""
    if dtype:
        return f"It loads, with the torchao package and dtype=torch.{dtype}."
    return "It loads, with the torchao package."


@MODEL_RULES.fails([CT, FP8, COMFYUI], "It does not read this layout; use --target diffusers.", RAN)
@MODEL_RULES.may_fail([MODELOPT], "It needs NVIDIA's modelopt package.", READ)
def _is_its_own_model(deployment: Deployment) -> bool:
    return deployment.model.is_diffusers


@MODEL_RULES.fails([TORCHAO], "One file has no config; name the pipeline's folder.", READ)
def _is_one_file(deployment: Deployment) -> bool:
    return deployment.one_file


@MODEL_RULES.may_fail(EVERY, "It reads single-file checkpoints of some models only, and not quantized ones.", READ)
def _is_single_file_denoiser(deployment: Deployment) -> bool:
    return deployment.model.is_denoiser and not deployment.model.is_diffusers


MODEL_RULES.append(DEPARTS)
