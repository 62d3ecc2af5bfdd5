"""python -m tools.conformance.server transformers|80|90|100: an engine, which answers requests in JSON Lines.

Each request is served in a forked process, so that architectures cannot disturb one another and a crash is a result.
"""

import contextlib
import gc
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import traceback
from importlib.metadata import version

from tools.conformance.decoding import NotLoadedError

SECONDS = 120  # for one load, unless the request says otherwise


def describe(error, engine):
    text = re.sub(r"(?<!\w)/[\w.+-]+/\S*", "…", " ".join(str(error).split()))[:300]  # results name no local path
    if isinstance(error, NotLoadedError):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if f"/{engine}/" in frame.filename), frames[-1])
    return f"{type(error).__name__} in {os.path.basename(frame.filename)}: {text or frame.line}"


def _attempt(engine, step, *arguments, seconds=SECONDS):
    """The step's result and its problem, of which one is empty."""
    signal.alarm(seconds)
    try:
        return step(*arguments), ""
    except Exception as error:
        traceback.print_exc()
        return None, describe(error, engine)


def _answers(engine, probe, request, outputs):
    """The problem of the source, then that of each output."""
    seconds = request.get("seconds", SECONDS)
    control, problem = _attempt(engine, probe.Control, request["source"], request["ranks"], seconds=seconds)
    yield problem
    for output in () if problem else outputs:
        yield _attempt(engine, control.check, *output, seconds=seconds)[1]


def _forked(answers):
    """What a child process yields before it ends."""
    gc.freeze()
    with tempfile.TemporaryFile("w+") as pipe, tempfile.TemporaryFile("w+") as modules:
        if not (child := os.fork()):
            try:
                for answer in answers:
                    print(json.dumps(answer), file=pipe, flush=True)
                print(*list(sys.modules), file=modules, flush=True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        pipe.seek(0), modules.seek(0)
        for name in modules.read().split():  # so that the next child starts warm
            if name not in sys.modules and not name.startswith(("transformers.models.", "vllm.model_executor.models.")):
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        return list(map(json.loads, pipe))


def _serve(engine, probe, request):
    if "survey" in request:
        from tools.conformance.vllm_survey import survey

        found = _forked(_attempt(engine, survey, folder) for folder in [request["survey"]])
        return found[0] if found else (None, "it crashes")
    outputs, problems = request["outputs"], []
    while True:
        control, *found = _forked(_answers(engine, probe, request, outputs[len(problems) :])) or ["it crashes"]
        problems += found
        if control or len(problems) == len(outputs):
            return control, problems
        problems.append("it crashes or hangs")


def main(name):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    engine, facts = "transformers" if name == "transformers" else "vllm", {}
    if engine == "vllm":
        importlib.import_module("tools.conformance.pretend_gpu").pretend(int(name))
        facts = importlib.import_module("tools.conformance.vllm_survey").classes()
    probe = importlib.import_module(f"tools.conformance.{engine}_probe")
    print(json.dumps({"version": version(engine), **facts}), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(_serve(engine, probe, json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
