"""The engines' servers, each in a process of its own and with a queue of its own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from qconvert.engines.serving.knowledge import GPUS

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
# Without these, much of the time goes into mapping fresh pages for each small tensor.
ENVIRONMENT |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 28))


class Client:
    """One engine, on one pretended GPU such as "SM90" if it needs one. Its server starts at the first request."""

    def __init__(self, python, engine, gpu, log):
        self.python = os.path.abspath(python)
        self.engine = engine
        self.gpu = gpu
        self.log = log
        self.queue = ThreadPoolExecutor(1)

    @cached_property
    def version(self):
        program = f"from importlib.metadata import version; print(version({self.engine!r}))"
        return subprocess.check_output([self.python, "-c", program], text=True).strip()

    @cached_property
    def process(self):
        return subprocess.Popen(
            [self.python, "-m", "tools.conformance.server", self.engine, self.gpu.removeprefix("SM")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log.open("w"),
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | ENVIRONMENT,
        )

    def ask(self, **request):
        """Returns the future of the server's reply."""

        def exchange():
            print(json.dumps(request), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
            if not line:
                raise RuntimeError(f"An engine's server has stopped. See {self.log}.")
            return json.loads(line)

        return self.queue.submit(exchange)


def clients_for(pythons, logs):
    """In the order of a row's outcomes. `pythons` is by engine. The older transformers is in vLLM's venv."""
    servers = [(pythons["vllm"], "transformers", ""), (sys.executable, "transformers", "")]
    servers += [(python, engine, gpu) for engine, python in pythons.items() for gpu in GPUS]
    return [Client(*server, logs / f"{number}-{server[1]}{server[2]}.log") for number, server in enumerate(servers)]


def first_answer(clients, **request):
    """Returns a function that gives the first result, and else the first problem, of one engine's GPUs in turn.

    Some architectures build on only some GPUs. The first is asked at once.
    """
    first = clients[0].ask(**request)

    def answer():
        result, problem = first.result()
        for client in clients[1:]:
            result = result or client.ask(**request).result()[0]
        return result, "" if result else problem

    return answer
