"""--logits and --max-kl: running a source once, and holding other models to what it predicts."""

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
    """The source in files that an engine loads. With an adapter, that is a merged copy in the temporary folder."""
    if not source.checkpoint.overlay:
        yield source
        return
    with TemporaryDirectory(prefix="qconvert-merged-") as folder:
        own: WriteOptions = {"output": Path(folder, "model"), "threads": options.get("threads"), "device": "cpu"}
        if not (record := pipeline.convert(partial(dense_conversion, [source], None), own))["passed"]:
            raise InputError("The source cannot be run: {subject}: {problem}.".format_map(record["findings"][0]))
        yield pipeline.read(Path(folder, "model"), {})[0]


def predicting(
    source: StoredModel, text: Source | None, trust_remote_code: bool, options: ReadOptions, needs_kl: bool = False
) -> Callable[[StoredModel], Tried]:
    """Runs the source, and returns what holds another model's predictions against its own."""
    from qconvert.inference.loading import require_extra
    from qconvert.inference.logits import baseline, hold_against

    require_extra("--logits")
    device, threads = machine_of(options)
    with runnable(source, options) as ready:
        wanted = baseline(ready, text, device, trust_remote_code, threads=threads)
    if needs_kl and not wanted.has_logits:
        raise InputError(f"--max-kl needs logits, and {source.checkpoint.label} gives embeddings. Drop the flag.")

    def hold(candidate: StoredModel) -> Tried:
        try:
            return Tried({"logits": hold_against(candidate, wanted, device, trust_remote_code, threads)})
        except BrokenCheckpointError as error:
            return Tried(findings=[error.finding])

    return hold
