"""The jobs that an engine is given, and the failures among them that say nothing of the checkpoint."""

import os
from collections import Counter

from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines.registry import ENGINES
from qconvert.errors import InputError, ResourceError
from qconvert.inference.pretrained import has_tokenizer, pretrained
from qconvert.inference.trial.loader_jobs import ask_loader, needs_trust, outline_of
from qconvert.inference.trial.process import Attempt, attempt, brief
from qconvert.inference.trial.trial_flags import Trial
from qconvert.io.json_documents import Json
from qconvert.models.model import Model
from qconvert.schemes.formats import DENSE

# The default time limit allows for starting and compiling kernels, and then for reading weights from slow storage.
BASE_SECONDS = 900
BYTES_A_SECOND = 25e6


def run_checkpoint(trial: Trial, checkpoint: Checkpoint, sequences: list[list[int]] | None, settings: Json) -> Attempt:
    """Runs a checkpoint on these token sequences, or else on new ones. `settings` are more entries for the job.

    Raises if the engine fails for a reason that is not the checkpoint's.
    """
    job = {"task": "run", "sequences": sequences, "strict": True, **settings}
    run = _attempt(trial, checkpoint, job)
    if run.result.get("blame") == "device" and trial.has_loader and not trial.needs_outputs:
        loading = load_without_values(trial, checkpoint)
        run = loading if loading.started else run
    elif run.result.get("again"):
        run = _attempt(trial, checkpoint, job | {"strict": False})
    if not run.done:
        _raise_if_not_its_fault(trial, checkpoint, run)
    return run


def load_without_values(trial: Trial, checkpoint: Checkpoint) -> Attempt:
    """Has the engine's loader take the checkpoint's names and shapes, into its draft model too if it has one."""
    task = {"task": "load", "has_draft": has_draft(checkpoint)}
    return ask_loader(trial, checkpoint, checkpoint.config, outline_of(checkpoint), task)


def has_draft(checkpoint: Checkpoint) -> bool:
    return any(map(Model(checkpoint.config, {}).is_in_draft, checkpoint.tensors))


def require_working_engine(trial: Trial, checkpoint: Checkpoint) -> None:
    """Raises ResourceError if the engine cannot run even a small sound model here.

    An engine's error is held against a checkpoint only if it can.
    """
    control = _attempt(trial, checkpoint, {"task": "control", "sound_config": _sound_config(trial.tensor_parallel)})
    if "error" in control.result:
        raise _cannot_start(trial, control.cause)


def _sound_config(ranks: int) -> Json:
    """Returns the config of a small Llama that splits over so many GPUs."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 128 * ranks,
        "intermediate_size": 128 * ranks,
        "num_attention_heads": 2 * ranks,
        "num_hidden_layers": 1,
        "vocab_size": 256 * ranks,
    }


def _attempt(trial: Trial, checkpoint: Checkpoint, task: Json) -> Attempt:
    denoisers = [part for part in checkpoint.parts if "_class_name" in part.config]
    job = {
        "runner": str(ENGINES[trial.engine].runner),
        "pretrained": pretrained(checkpoint, trial.trust_remote_code, trial.title),
        "config": checkpoint.config,
        "denoisers": {part.root.rstrip("/"): part.config["_class_name"] for part in denoisers},
        "dtype": _usual_dtype(checkpoint),
        "has_tokenizer": has_tokenizer(checkpoint),
        "tensor_parallel": trial.tensor_parallel,
        "device": trial.device,
        "threads": trial.threads,
        **task,
    }
    seconds = trial.seconds or round(BASE_SECONDS + checkpoint.size / BYTES_A_SECOND)
    return attempt(trial.python, job, seconds, _environment(trial))


def _environment(trial: Trial) -> dict[str, str]:
    """Returns the variables that hold the engine to the threads and the GPUs that were asked for."""
    environment = {}
    if trial.threads:
        environment["OMP_NUM_THREADS"] = str(trial.threads)
    indices = trial.device.partition(":")[2]
    if trial.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif indices:
        # An index of --device counts among the GPUs that we can see.
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        visible = dict(enumerate(gpu for gpu in listed if gpu))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.get(int(index), index) for index in indices.split(","))
    return environment


def _usual_dtype(checkpoint: Checkpoint) -> str:
    """Returns the dtype of most of a checkpoint's unquantized tensors, for an engine whose configs name none."""
    tensors = checkpoint.tensors.values()
    counts = Counter(tensor.dtype for tensor in tensors if tensor.name.endswith(("bias", ".weight")))
    return max(DENSE, key=lambda name: counts[str(DENSE[name].dtype)])


def _raise_if_not_its_fault(trial: Trial, checkpoint: Checkpoint, run: Attempt) -> None:
    """Raises the error for a failed run whose cause lies in the machine, the installation or the flags."""
    label = checkpoint.label
    blame = run.result.get("blame")
    if not run.started:
        if run.timed_out:
            raise ResourceError(
                f"{trial.title} did not start in time ({run.cause}). If it is slow, raise --run-timeout."
            )
        raise _cannot_start(trial, run.cause)
    if blame == "trust" and not trial.trust_remote_code:
        raise needs_trust(checkpoint)
    if blame == "inputs":
        raise InputError(f"{label} cannot be run: {run.cause.partition(': ')[2]}. Leave out --run.")
    import_error = run.first_raised("ModuleNotFoundError", "ImportError")
    if import_error and "error" in run.result:
        raise InputError(
            f"{trial.title} needs another package for {label} ({brief(import_error)}). Install it for {trial.python}."
        )
    memory_error = run.first_raised("OutOfMemoryError", "MemoryError")
    if memory_error:
        raise ResourceError(
            f"Memory ran out while {trial.title} ran {label} ({brief(memory_error)}). Free some, or use more GPUs."
        )
    if blame == "system" or (blame == "files" and not checkpoint.origin.is_local):
        raise ResourceError(f"The disk or the network failed while {trial.title} ran {label} ({run.cause}).")


def _cannot_start(trial: Trial, cause: str) -> ResourceError:
    mend = "Name a build that can with --engine-python"
    if trial.device == "cpu":
        mend += ", or drop --device cpu, which hides the GPUs from it"
    return ResourceError(
        f"{trial.title} cannot start on this machine ({cause}), which says nothing of the checkpoint. {mend}."
    )
