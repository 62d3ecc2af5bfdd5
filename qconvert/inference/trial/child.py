"""python child.py FOLDER: do the job in FOLDER/job.json, and keep FOLDER/result.json up to date.

The result is rewritten at each stage, so that it says how far an engine got before it crashed.
"""

import json
import math
import os
import random
import runpy
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MOST_TOKENS = 24  # in a sequence
RANDOM_TOKENS = 12  # in a sequence for a model that has no tokenizer
MOST_COLUMNS = 2048  # of the outputs that are kept for comparing
# Unlike one another, so that a model's results differ, and unfinished, so that its next token is no formality.
TEXTS = (
    "The river rose all night, and by morning the lower fields were",
    "To make the sauce, melt the butter and slowly stir in the",
    "def mean(values):\n    return sum(values) /",
    "I loved this film, and would happily watch it",
    "The central bank left interest rates unchanged on Thursday, saying that",
    "Water boils at a lower temperature on a mountain because the",
    "What is the capital of France? The capital of France is",
    "The hotel was dirty, the staff were rude, and we will never",
    "She opened the letter, read it twice, and put it back in the",
    "A triangle has three sides, and the sum of its angles is",
    "The home team scored twice in the last ten minutes to win the",
    "Take one tablet a day with food, and call your doctor if you",
    "If the server does not answer, check the cable and restart the",
    "The Roman Empire reached its greatest size during the reign of",
    "The tenant shall pay the rent on the first day of each",
    "Bees carry pollen from one flower to another, which helps the",
)


def main(folder: Path) -> None:
    """Does the job's task, which is `find`, `control` or `run` for a runner, and `survey` or `load` for a loader."""
    job = json.loads((folder / "job.json").read_text())
    result: Json = {}

    def tell(**news: Any) -> None:
        """Adds entries to the result, and replaces its file in one step."""
        result.update(news)
        (folder / "result.part").write_text(json.dumps(result))
        (folder / "result.part").replace(folder / "result.json")

    _lend_probe()
    if job["task"] in ("survey", "load"):
        _ask_loader(job, tell)
        return
    runner = runpy.run_path(job["runner"])
    tell(stage="start", absent=[name for name in runner["NEEDS"] if find_spec(name) is None])
    if job["task"] == "find":
        tell(version=_installed_version(runner["NEEDS"][0]))
        return
    try:
        tell(stage="load", **runner["start"](job))
        if job["task"] == "control":
            runner["control"](job)
        else:
            _run(runner["run"], job, folder, tell)
        tell(stage="done")
    except Exception as error:
        traceback.print_exc()
        tell(error=f"{type(error).__name__}: {error}", blame=_blame(error))
        tell(**runner["explain"](job, (folder / "log").read_text("utf-8", "replace")))


def _lend_probe() -> None:
    """Makes `qconvert.probe` importable in this Python, without running the rest of the package."""
    package = types.ModuleType("qconvert")
    package.__path__ = [str(Path(__file__).parents[2])]
    sys.modules["qconvert"] = package


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _ask_loader(job: Json, tell: Callable[..., None]) -> None:
    """Does a task in a serving engine's loader, on a pretended GPU."""
    # What the engine writes, copies of the checkpoint's code among it, goes when the job does.
    os.environ.update(TMPDIR=job["scratch"], HF_MODULES_CACHE=job["scratch"])
    tell(stage="start", capability=job["capability"])
    try:
        from qconvert import probe

        loader = probe.start(job["engine"], job["capability"])
        from qconvert.probe.tasks import do

        tell(stage="load", version=metadata.version(job["engine"]), device=f"a pretended SM{job['capability']}")
        tell(**do(loader, job), stage="done")
    except Exception as error:
        traceback.print_exc()
        tell(error=f"{type(error).__name__}: {error}", blame=_blame(error))


def _run(run: Callable[..., Json], job: Json, folder: Path, tell: Callable[..., None]) -> None:
    """Calls a runner's `run`, saves evenly spaced columns of its outputs, and tells the rest of its answer."""
    import numpy

    def inputs(tokenizer: Any, config: Any) -> list[list[int]]:
        """Returns the token sequences to run. The runner calls this once the model is loaded."""
        sequences: list[list[int]] = job["sequences"] or sequences_for(tokenizer, config)
        tell(stage="run", sequences=sequences)
        return sequences

    answer = run(job, inputs)
    outputs = numpy.asarray(answer.pop("outputs"), numpy.float32)
    # A model rules a token out with minus infinity, and does so in every row.
    ruled_out = numpy.isneginf(outputs).all(0)
    outputs[:, ruled_out & ~ruled_out.all()] = 0
    step = math.ceil(outputs.shape[1] / MOST_COLUMNS)
    numpy.save(folder / "outputs.npy", outputs[:, ::step])
    tell(finite=bool(numpy.isfinite(outputs).all()), **answer)


def sequences_for(tokenizer: Any, config: Any) -> list[list[int]]:
    """Returns a short sequence of token ids for each of TEXTS. With no tokenizer, the ids are seeded random ones."""
    vocabulary = getattr(config, "vocab_size", None) or 256
    if tokenizer is None:
        sequences = _random_sequences(vocabulary, getattr(config, "bos_token_id", None))
    else:
        sequences = [tokenizer.encode(text) for text in TEXTS]
    fitting = []
    for sequence in sequences:
        fitting.append([token % vocabulary for token in sequence[:MOST_TOKENS]])
    return fitting


def _random_sequences(vocabulary: int, first_token: object) -> list[list[int]]:
    generator = random.Random(0)
    opening = [first_token] if isinstance(first_token, int) else []
    sequences = []
    for _ in TEXTS:
        # They come from the first quarter, since late tokens of a vocabulary are special, unused or rare.
        tokens = [int(generator.random() * vocabulary / 4) for _ in range(RANDOM_TOKENS)]
        sequences.append(opening + tokens)
    return sequences


def _blame(error: BaseException) -> str | None:
    """Returns a word for what is at fault, if that is plainly not the checkpoint."""
    if "trust_remote_code" in str(error):
        return "trust"
    if "finds no device" in str(error):
        return "device"
    if str(error).startswith("qconvert cannot"):
        return "inputs"
    if isinstance(error, OSError):
        return "system" if error.errno else "files"
    return None


def _follow_parent() -> None:
    """Ends this process group once the parent, which holds our stdin open, is gone.

    If the parent is killed outright, the engine must not stay behind on the GPU.
    """
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # an engine may hang or crash as it shuts down, which says nothing of the checkpoint
