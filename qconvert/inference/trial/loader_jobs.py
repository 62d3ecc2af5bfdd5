"""Jobs for an engine's loader alone, with no weights and a pretended GPU. `probe/` does them in the engine's Python."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import InputError
from qconvert.inference.trial.process import Attempt, attempt
from qconvert.inference.trial.trial_flags import Trial
from qconvert.io.json_documents import Json, dump_json

Outline = Mapping[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape

# The GPUs that are pretended, in turn, until one takes the model. Some kernels exist only for the second.
CAPABILITIES = (90, 100)
BASE_SECONDS = 900
TENSORS_A_SECOND = 50


def outline_of(checkpoint: Checkpoint) -> Outline:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()}


def ask_loader(trial: Trial, checkpoint: Checkpoint, config: Json, outline: Outline, task: Json) -> Attempt:
    """Has the engine's loader do a task on a model of this config and these tensors, and returns how far it got.

    `checkpoint` lends its own Python code, if that is trusted. Raises InputError if the code is needed and is not.
    """
    seconds = trial.seconds or BASE_SECONDS + len(outline) / TENSORS_A_SECOND
    failures = []
    with _config_folder(checkpoint, config, trial.trust_remote_code) as folder:
        job = {"engine": trial.engine, "folder": str(folder), "outline": outline, **task}
        job |= {"tensor_parallel": trial.tensor_parallel, "trust_remote_code": trial.trust_remote_code}
        for capability in CAPABILITIES:
            run = attempt(trial.python, job | {"capability": capability}, seconds, {"HF_HUB_OFFLINE": "1"})
            if run.result.get("blame") == "trust" and not trial.trust_remote_code:
                raise needs_trust(checkpoint)
            if run.done or run.timed_out or not run.started:
                return run
            failures.append(run)
    return failures[0]


def needs_trust(checkpoint: Checkpoint) -> InputError:
    problem = f"{checkpoint.label} needs its own Python code to run"
    return InputError(f"{problem}. Read that code, then pass --trust-remote-code.")


@contextmanager
def _config_folder(checkpoint: Checkpoint, config: Json, with_code: bool) -> Generator[Path]:
    """Yields a folder with this config, the checkpoint's other JSON files, and its code only if that may run."""
    suffixes = (".json", ".py") if with_code else (".json",)
    with TemporaryDirectory(prefix="qconvert-config-") as name:
        folder = Path(name)
        for file in checkpoint.origin.files:
            is_of_quantization = "quant" in file and "quantization_config" not in config
            if "/" not in file and file.endswith(suffixes) and not is_of_quantization:
                checkpoint.origin.copy(file, folder / file)
        (folder / "config.json").write_bytes(dump_json(config))
        yield folder
