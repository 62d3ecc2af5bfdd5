"""Makes releases of a trained model by the command line, and measures each as it will be served.

    python -m benchmarks.releases WORK ibm-granite/granite-3.1-1b-a400m-instruct
    python -m benchmarks.releases WORK HuggingFaceTB/SmolLM2-135M-Instruct --only w4a4-gptq --also OTHER_TOOLS_OUTPUT

Whatever is fitted is fitted to fixtures/chats.jsonl, and everything is judged on Python's language reference.
Each figure is kept in WORK as it is measured, so a run that is stopped carries on where it was.
"""

import argparse
import json
import resource
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.predictions import downloaded
from benchmarks.timing import QCONVERT, timed
from qconvert.inference.built_in_text import text_to_judge_on

CHATS = Path(__file__).parent.parent / "fixtures/chats.jsonl"
CALIBRATION = "--calibration {calibration}"
FITTED = "--text {chats} --tokens {fitted_tokens}"
# The main schemes, with no method or transform.
SCHEMES = {
    "int8-row": "-s int8-row",
    "fp8-token": "-s fp8-token",
    "nvfp4": "-s nvfp4",
    "w8a8-plain": "-s W8A8 --transform none",
    "fp8-block128": "-s fp8-block128",
    "int4-group128": "-s int4-group128",
    "fp8-static-kv": f"-s fp8-tensor --activations static --kv-cache fp8 {CALIBRATION}",
    "w4a4-plain": f"-s nvfp4 --activations static --scale-rule max {CALIBRATION}",
}
FITTED_RELEASES = {
    "nvfp4-plain": "-s nvfp4 --scale-rule max",
    "w8a8": f"-s W8A8 {FITTED}",
    "w8a8-gptq": f"-s W8A8 --method gptq {FITTED}",
    "w4a4-gptq": f"-s nvfp4 --activations static --method gptq {FITTED}",
    "w4a4-tune": f"-s nvfp4 --activations static --method tune {FITTED}",
    "nvfp4-gptq": f"-s nvfp4 --method gptq {FITTED}",
    "nvfp4-tune": f"-s nvfp4 --method tune {FITTED}",
}
RELEASES = SCHEMES | FITTED_RELEASES
CALIBRATION_TOKENS = 1024
FITTED_TOKENS = 8192


@dataclass(frozen=True)
class Bench:
    source: Path
    work: Path
    tokens: int  # that are judged on
    fitted_tokens: int = FITTED_TOKENS

    @property
    def reference(self):
        return self.work / f"reference-{self.tokens}.safetensors"

    def text(self):
        path = self.work / "language-reference.txt"
        path.write_text(text_to_judge_on(self.tokens)[0].content)
        return path

    def calibration(self):
        path = self.work / "calibration.safetensors"
        if not path.exists():
            timed([*QCONVERT, "calibrate", self.source, "--text", CHATS, "--tokens", CALIBRATION_TOKENS, "-o", path])
        return path

    def measure(self, checkpoint):
        """Returns `summary` of `verify --logits`, with its peak memory. Another tool's output need not pass."""
        report = self.work / "report.json"
        flags = ["--logits", "--text", self.text(), "--tokens", self.tokens, "--report", report]
        flags += ["--reference", self.reference]
        timing = timed([*QCONVERT, "verify", checkpoint, "--against", self.source, *flags], statuses=(0, 1))
        record = json.loads(report.read_text())
        return {"summary": record["summary"], "findings": record["findings"], "verify_megabytes": timing.megabytes}

    def release(self, flags):
        """Makes a release and measures it. Its time is that of the processors, for the whole command."""
        output = self.work / "output"
        places = {"chats": CHATS, "fitted_tokens": self.fitted_tokens}
        if CALIBRATION in flags:
            places["calibration"] = self.calibration()
        words = [word.format(**places) for word in shlex.split(flags)]
        started = processor_seconds()
        timing = timed([*QCONVERT, "quantize", self.source, *words, "-o", output, "--overwrite"])
        cost = {"seconds": processor_seconds() - started, "megabytes": timing.megabytes}
        made = json.loads((output / "qconvert-report.json").read_text())["summary"]
        figures = self.measure(output) | cost | {"transform": made.get("transform")}
        shutil.rmtree(output)
        return figures

    def kept(self, name, compute, argument):
        path = self.work / f"{name}.{self.tokens}.json"
        if not path.exists():
            path.write_text(json.dumps(compute(argument)))
        return json.loads(path.read_text())


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def print_header():
    print("| Release | KL | Median | 99th percentile | Maximum | Top-1 | Seconds to make | MB to measure |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")


def print_row(name, figures):
    logits = figures["summary"]["logits"]
    spread = [f"{logits[key]:.3g}" for key in ("kl_median", "kl_p99", "kl_max")]
    cells = [name, f"{logits['kl']:.4f} ± {logits['kl_stderr']:.4f}", *spread, f"{logits['top1_agreement']:.1%}"]
    cells += [f"{figures.get('seconds', 0):.0f}", f"{figures['verify_megabytes']:.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to judge on")
    parser.add_argument("--fitted-tokens", type=int, default=FITTED_TOKENS)
    parser.add_argument("--only", nargs="*", choices=RELEASES, default=SCHEMES, help="default: the main schemes")
    parser.add_argument("--also", nargs="*", type=Path, default=(), help="other tools' checkpoints, to measure")
    arguments = parser.parse_args()
    work = arguments.work / Path(arguments.model).name
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(downloaded(arguments.model), work, arguments.tokens, arguments.fitted_tokens)
    print_header()
    for name in arguments.only:
        print_row(name, bench.kept(name, bench.release, RELEASES[name]))
    for folder in arguments.also:
        print_row(str(folder), bench.kept(f"other-{folder.name}", bench.measure, folder))


if __name__ == "__main__":
    main()
