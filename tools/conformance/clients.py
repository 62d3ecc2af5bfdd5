"""The engines' servers, each in a process of its own and with a queue of its own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qconvert.engines.vllm.evidence import GPUS

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
# Without these, much of the time goes into mapping fresh pages for each small tensor.
ENVIRONMENT |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 28))


class Client:
    def __init__(self, python, engine, log):
        self.queue = ThreadPoolExecutor(1)
        self.process = subprocess.Popen(
            [os.path.abspath(python), "-m", "tools.conformance.server", engine],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log.open("w"),
            text=True,
            cwd=Path(__file__).parents[2],
            env=os.environ | ENVIRONMENT,
        )
        self.log, self.greeting = log, self.queue.submit(self._reply)

    def _reply(self):
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"An engine's server has stopped. See {self.log}.")
        return json.loads(line)

    def ask(self, **request):
        def exchange():
            print(json.dumps(request), file=self.process.stdin, flush=True)
            return self._reply()

        return self.queue.submit(exchange)


def start(vllm_python, logs):
    """In the order of a row's outcomes. The older transformers is the one that vLLM installs."""
    servers = [(vllm_python, "transformers"), (sys.executable, "transformers")]
    servers += [(vllm_python, gpu.removeprefix("SM")) for gpu in GPUS]
    return [Client(python, engine, logs / f"{number}-{engine}.log") for number, (python, engine) in enumerate(servers)]
