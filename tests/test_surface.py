"""What is promised for good. Add to these tables as the surface grows; take nothing out of them."""

import inspect
import typing

import pytest

import qconvert
from qconvert.cli.commands import cli as group

MACHINE = "revision device threads"
READING = f"{MACHINE} block_size scale_axis scale_divides unscaled scale_order"
GATING = f"{READING} max_error max_block_error min_quantized max_size waive report ray"
WRITING = f"{GATING} output overwrite dry_run max_shard_size push_to_hub card exclude include"
CHOOSING = "skip set recipe like budget layout scale_rule margin scale_dtype activations calibration"
METHOD = "method transform text tokens sequence_length seed trust_remote_code"
TARGET, MODEL = "target tensor_parallel", "text trust_remote_code"
ENGINE = "run engine_python run_timeout max_output_error"
LOGITS = "logits tokens sequence_length reference"
EARLIER = "adapter baseline tolerance"
ROUNDING = "scale_dtype scale_rule margin amax"
# Each name's positional parameters in order, and its keywords.
COMMANDS = {
    "quantize": ("source scheme", f"{WRITING} {CHOOSING} {METHOD} {TARGET} adapter dtype kv_cache max_kl"),
    "convert": ("source", f"{WRITING} dtype adapter"),
    "compare": ("checkpoints against", f"{READING} {MODEL} against_revision adapter {LOGITS} waive report"),
    "dequantize": ("source", f"{WRITING} dtype"),
    "inspect": ("path", f"{READING} stats"),
    "verify": ("checkpoint against", f"{GATING} {TARGET} {MODEL} against_revision {LOGITS} max_kl {ENGINE} {EARLIER}"),
    "calibrate": ("source output", f"{MACHINE} {MODEL} tokens seed overwrite adapter"),
    "devices": ("", ""),
}
TRAINING = {
    "fake_quantize": ("tensor scheme", ROUNDING),
    "quantize_tensor": ("tensor scheme", ROUNDING),
    "dequantize_tensor": ("quantized dtype", ""),
    "QuantizedTensor": ("scheme codes scales zero_points global_scale dtype", ""),
    "DelayedScalingFP8": ("history margin", ""),
}
SHORT_FLAGS = {"scheme": "-s", "output": "-o", "quiet": "-q"}


@pytest.mark.parametrize("name", COMMANDS | TRAINING)
def test_each_function_keeps_its_parameters(name):
    positional, keywords = map(str.split, (COMMANDS | TRAINING)[name])
    keywords += ["progress"] if name in COMMANDS and name != "devices" else []
    parameters = inspect.signature(getattr(qconvert, name)).parameters
    shared = typing.get_args(parameters["options"].annotation)[0].__optional_keys__ if "options" in parameters else ()
    ordered = [key for key, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert name in qconvert.__all__ and ordered[: len(positional)] == positional
    assert set(keywords) <= {*parameters, *shared}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_keeps_its_flags(name):
    positional, keywords = map(str.split, COMMANDS[name])
    words = [*positional[1:], *keywords, "json", "quiet", "debug"]
    promised = {f"--{word.replace('_', '-')}" for word in words} | {SHORT_FLAGS.get(word, "-q") for word in words}
    assert {*positional[:1], *promised} <= {flag for each in group.commands[name].params for flag in each.opts}


@pytest.mark.parametrize(("passed", "status"), [(True, 0), (False, 1)])
def test_a_result_keeps_its_exit_status(cli, monkeypatch, passed, status):
    monkeypatch.setattr("qconvert.api.verify.verify", lambda **_: {"passed": passed})
    assert cli("verify", "model", "--json")[0] == status


@pytest.mark.parametrize(
    ("error", "status"), [(qconvert.InputError, 2), (qconvert.ResourceError, 3), (KeyboardInterrupt, 130)]
)
def test_an_error_keeps_its_exit_status(cli, monkeypatch, error, status):
    def fail(**_):
        raise error

    monkeypatch.setattr("qconvert.api.verify.verify", fail)
    assert cli("verify", "model")[0] == status


def test_the_errors_keep_their_base():
    assert {"QconvertError", "InputError", "ResourceError"} <= set(qconvert.__all__)
    assert {qconvert.InputError, qconvert.ResourceError} <= set(qconvert.QconvertError.__subclasses__())
