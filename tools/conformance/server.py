"""python -m tools.conformance.server ENGINE CAPABILITY: an engine, which answers requests in JSON Lines.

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
from functools import partial

from qconvert import probe
from qconvert.probe.loader import NotLoadedError

OF_ONE_MODEL = ("transformers.models.", "transformers_modules", "vllm.model_executor.models.", "vllm.models.")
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


def _answers(engine, control_class, request, outputs):
    """The problem of the source, then that of each output."""
    seconds = request.get("seconds", SECONDS)
    control, problem = _attempt(engine, control_class, request["source"], request["ranks"], seconds=seconds)
    yield problem
    for output in () if problem else outputs:
        yield _attempt(engine, control.check, *output, seconds=seconds)[1]


def _forked(answers):
    """What a child process yields before it ends."""
    gc.freeze()
    with tempfile.TemporaryFile("w+") as pipe, tempfile.TemporaryFile("w+") as modules:
        if not (child := os.fork()):
            try:
                gc.disable()  # it is short-lived
                for answer in answers:
                    print(json.dumps(answer), file=pipe, flush=True)
                print(*list(sys.modules), file=modules, flush=True)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        pipe.seek(0), modules.seek(0)
        for name in modules.read().split():  # so that the next child starts warm
            if name not in sys.modules and not name.startswith(OF_ONE_MODEL):
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        return list(map(json.loads, pipe))


def _try_outputs(engine, control_class, request):
    """Returns the problem of the source, and that of each output. An output that crashes does not stop the rest."""
    outputs, problems = request["outputs"], []
    while True:
        control, *found = _forked(_answers(engine, control_class, request, outputs[len(problems) :])) or ["it crashes"]
        problems += found
        if control or len(problems) == len(outputs):
            return control, problems
        problems.append("it crashes or hangs")


def _alone(engine, step, *arguments):
    """Returns the result of one step in a forked process, and its problem."""
    found = _forked(_attempt(engine, step, *arguments) for _ in range(1))
    return found[0] if found else (None, "it crashes")


def _serve_transformers(request):
    from tools.conformance.transformers_probe import Control

    return _try_outputs("transformers", Control, request)


def _serve_loader(loader, request):
    from qconvert.probe.survey import survey
    from tools.conformance.loader_control import Control, launch_of

    if "classes" in request:
        return loader.classes()
    if "derive" in request:
        from tools.conformance.derived_tensors import derive

        return _alone(loader.name, derive, loader, *request["derive"])
    with_draft = request.get("with_draft", False)
    if "survey" in request:
        return _alone(loader.name, survey, loader, launch_of(request["survey"], 1, with_draft), request["tensors"])
    return _try_outputs(loader.name, partial(Control, loader, with_draft=with_draft), request)


def main(engine, capability):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    serve = partial(_serve_loader, probe.start(engine, int(capability))) if capability else _serve_transformers
    for line in sys.stdin:
        print(json.dumps(serve(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
