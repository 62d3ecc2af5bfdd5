"""python child.py FOLDER: do the job in FOLDER/job.json, and keep FOLDER/result.json up to date.

The result is rewritten at each stage, so that it says how far an engine got before it crashed.
"""

import json
import os
import random
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MOST_TOKENS, MOST_COLUMNS = 24, 2048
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
    job, result = json.loads((folder / "job.json").read_text()), Json()

    def tell(**news: Any) -> None:
        result.update(news)
        (folder / "result.part").write_text(json.dumps(result))
        (folder / "result.part").replace(folder / "result.json")

    engine = runpy.run_path(job["runner"])
    tell(stage="start", absent=[name for name in engine["NEEDS"] if find_spec(name) is None])
    if job["task"] == "find":
        return
    try:
        tell(stage="load", **engine["start"](job))
        if job["task"] == "control":
            engine["control"](job)
        else:
            _run(engine["run"], job, folder, tell)
        tell(stage="done")
    except Exception as error:
        traceback.print_exc()
        tell(error=f"{type(error).__name__}: {error}", blame=_blame(error))
        tell(**engine["explain"](job, (folder / "log").read_text("utf-8", "replace")))


def _run(run: Callable[..., Json], job: Json, folder: Path, tell: Callable[..., None]) -> None:
    import numpy

    def inputs(tokenizer: Any, config: Any) -> list[list[int]]:
        """The engine calls this once the model is loaded."""
        sequences: list[list[int]] = job["sequences"] or sequences_for(tokenizer, config)
        tell(stage="run", sequences=sequences)
        return sequences

    found = run(job, inputs)
    outputs = numpy.asarray(found.pop("outputs"), numpy.float32)
    # A model rules a token out with minus infinity, and does so in every row.
    ruled_out = numpy.isneginf(outputs).all(0)
    outputs[:, ruled_out & ~ruled_out.all()] = 0
    numpy.save(folder / "outputs.npy", outputs[:, :: -(-outputs.shape[1] // MOST_COLUMNS)])
    tell(finite=bool(numpy.isfinite(outputs).all()), **found)


def sequences_for(tokenizer: Any, config: Any) -> list[list[int]]:
    vocabulary = getattr(config, "vocab_size", None) or 256
    if tokenizer is None:
        # Late tokens of a vocabulary are special, unused or rare.
        draw, first = random.Random(0).random, getattr(config, "bos_token_id", None)
        opening = [first] if isinstance(first, int) else []
        sequences = [opening + [int(draw() * vocabulary / 4) for _ in range(12)] for _ in TEXTS]
    else:
        sequences = [tokenizer.encode(text) for text in TEXTS]
    return [[token % vocabulary for token in sequence[:MOST_TOKENS]] for sequence in sequences]


def _blame(error: BaseException) -> str | None:
    """What is at fault, if it is plainly not the checkpoint."""
    if "trust_remote_code" in str(error):
        return "trust"
    if str(error).startswith("qconvert cannot"):
        return "inputs"
    if isinstance(error, OSError):
        return "system" if error.errno else "files"
    return None


def _follow_parent() -> None:
    """The parent holds our stdin open. If it is killed outright, the engine must not stay behind on the GPU."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # an engine may hang or crash as it shuts down, which says nothing of the checkpoint
