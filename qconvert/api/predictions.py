"""--logits and --max-kl: running a source once, and comparing other models' predictions with its own."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from qconvert import pipeline
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.trial.engine_trial import Tried
from qconvert.inputs.locate import Source
from qconvert.options import ReadOptions, WriteOptions, machine_of
from qconvert.plan.conversion import dense_conversion
from qconvert.plan.source import StoredModel


@contextmanager
def runnable(source: StoredModel, options: ReadOptions) -> Generator[StoredModel]:
    """Yields the source in files that an engine can load. If steps change it, that is a temporary copy."""
    if not source.is_changed_by_steps:
        yield source
        return
    with TemporaryDirectory(prefix="qconvert-merged-") as folder:
        merged = Path(folder, "model")
        merge_options: WriteOptions = {"output": merged, "threads": options.get("threads"), "device": "cpu"}
        record = pipeline.convert(partial(dense_conversion, [source], max_shard_size=None), merge_options)
        if not record["passed"]:
            finding = record["findings"][0]
            raise InputError(f"The source cannot be run: {finding['subject']}: {finding['problem']}.")
        yield pipeline.read(merged, {})[0]


def predict(
    source: StoredModel, text: Source | None, trust_remote_code: bool, options: ReadOptions, needs_kl: bool = False
) -> Callable[[StoredModel], Tried]:
    """Runs the source, and returns a function that runs another model and compares the predictions of the two.

    With `needs_kl`, a source that gives embeddings in place of logits is refused.
    """
    from qconvert.inference.loading import require_extra
    from qconvert.inference.logits import compare_predictions, source_predictions

    require_extra("--logits")
    device, threads = machine_of(options)
    with runnable(source, options) as loadable:
        predictions = source_predictions(loadable, text, device, trust_remote_code, threads=threads)
    if needs_kl and not predictions.has_logits:
        raise InputError(f"--max-kl needs logits, and {source.checkpoint.label} gives embeddings. Drop the flag.")

    def compare_with_source(candidate: StoredModel) -> Tried:
        try:
            figures = compare_predictions(candidate, predictions, device, trust_remote_code, threads)
        except BrokenCheckpointError as error:
            return Tried(findings=[error.finding])
        return Tried(summary={"logits": figures})

    return compare_with_source
