"""The step before the jobs, in which a method that runs the model chooses codes and scales.

The jobs then write and check those codes like any others. For a method that only rounds, this step does nothing.
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from qconvert.io.json_documents import Json
from qconvert.methods import METHODS
from qconvert.methods.method import MethodSummary, ModelPass
from qconvert.options import ReadOptions, machine_of, progress_counter
from qconvert.output.staging import Stage
from qconvert.plan.conversion import Conversion, ModelRun
from qconvert.plan.schedule import Job

if TYPE_CHECKING:
    from qconvert.backends.select import Device


class Devices(NamedTuple):
    """Where a conversion's work is done."""

    jobs: str  # a value of `--device`
    threads: int | None
    model: "Device | None"  # None if the method does not run the model


def choose_devices(conversion: Conversion, options: ReadOptions) -> Devices:
    """Divides `--device` between the method and the jobs. Raises if the method cannot run on this machine."""
    device, threads = machine_of(options)
    if conversion.model_run is None:
        return Devices(jobs=device, threads=threads, model=None)
    model_device = _load_pass(conversion.model_run).choose_device(device, threads)
    # The jobs only write and check what was chosen, which needs none of our GPU kernels.
    jobs_device = "reference" if device == "reference" else "cpu"
    return Devices(jobs=jobs_device, threads=threads, model=model_device)


def run_method(
    conversion: Conversion, jobs: list[Job], stage: Stage, devices: Devices, options: ReadOptions, run: Json
) -> tuple[list[Job], MethodSummary | None]:
    """Returns the jobs, pointed at the codes that the method left in the stage, and its summary. Fills in `run`."""
    model_run = conversion.model_run
    if model_run is None or devices.model is None:
        return jobs, None
    start_progress = partial(progress_counter, options.get("progress"))
    jobs, summary = _load_pass(model_run).choose_codes(
        model_run.source, model_run.dataset, jobs, stage.layers, devices.model, start_progress
    )
    run["device"] = devices.model.name
    run["device_reason"] = devices.model.reason
    run["resumed_layers"] = summary.resumed_layers
    return jobs, summary


def _load_pass(model_run: ModelRun) -> ModelPass:
    method = METHODS[model_run.method]
    assert method.load_pass, f"--method {method.name} runs the model, so its record needs `load_pass`"
    return method.load_pass()
