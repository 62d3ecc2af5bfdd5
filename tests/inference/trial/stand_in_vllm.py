"""Stands in for the `vllm` package, to fail in the ways that an engine does. `stand_in` in its config says how."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace as Record

__version__ = "9.9"
MACHINE, NOTES = os.environ.get("STAND_IN_MACHINE"), Path(os.environ["STAND_IN_NOTES"])
SamplingParams = dict
sys.modules["vllm.platforms"] = Record(
    current_platform=Record(device_type="" if MACHINE == "no device" else "cpu", is_cpu=lambda: True)
)
STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(120)"


class LLM:
    supported_tasks, runner_type = ("generate",), "generate"
    model_config = Record(architecture="StandIn", hf_text_config=Record(vocab_size=64), get_vocab_size=lambda: 64)

    def __init__(self, model, **settings):
        self.how = json.loads(Path(model, "config.json").read_text()).get("quantization_config", {}).get("stand_in")
        (NOTES / "gpus").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
        (NOTES / "settings").write_text(json.dumps(settings | {"threads": os.environ.get("OMP_NUM_THREADS")}))
        if MACHINE == "busy":
            raise ValueError("Free memory on device is less than desired")
        if self.how == "raise":
            print("(Worker) Traceback (most recent call last):\n(Worker) KeyError: '\x1b[2Jqkv'")
            raise RuntimeError("A worker failed. See above.")
        if self.how == "package":
            subprocess.run([sys.executable, "-c", "import absent_kernels"], check=True)
        if self.how == "memory":
            raise MemoryError
        if self.how in ("weight_scale", "input_scale") and settings["model_loader_extra_config"]:
            raise ValueError(f"Following weights were not initialized from checkpoint: {{'qkv.{self.how}'}}")
        if self.how == "hang":
            worker = subprocess.Popen([sys.executable, "-c", STUBBORN], stdout=subprocess.PIPE)
            worker.stdout.readline()
            (NOTES / "part").write_text(f"{os.getpid()} {worker.pid}")
            (NOTES / "part").rename(NOTES / "pids")
            time.sleep(120)

    def get_tokenizer(self):
        return Record(encode=lambda text: list(text.encode()))

    def generate(self, prompts, settings, use_tqdm):
        if self.how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        signal_, noise = (random.Random(f"{salt}{prompts}").gauss for salt in "ab")
        size = {"nan": float("nan"), "near": 0.2, "far": 2}.get(self.how, 0)
        logprobs = {token: Record(logprob=signal_(0, 1) + size * noise(0, 1)) for token in range(64)}
        return [Record(outputs=[Record(logprobs=[logprobs])])]
