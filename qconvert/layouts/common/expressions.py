"""Regular expressions from a config. One that backtracks without end is refused, since it would hang a loader too.

`re` cannot be stopped. So a name that a pattern has many ways to match goes to a child process, which a timer ends.
"""

import json
import math
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
import weakref
from contextlib import suppress

from qconvert.errors import InputError, ResourceError
from qconvert.io import limits
from qconvert.layouts.common.config_section import bad_config

_REPEATED_GROUP = re.compile(r"\)\s*[*+{]|#")  # a comment could stand between the two
_ONE_WAY = re.compile(r"(?<!\\)\\[dw][*+]\\\.(?![\s*?{])")  # as in `layers\.\d+\.`
_REPEAT, _OPTION = re.compile(r"[*+{]"), re.compile(r"(?<![(*+])\?|\\.\?")
_FEW_WAYS = 1_000_000  # `re` tries this many in about 10 ms
_FAIR_SECONDS = 1e-4  # for one match, which as a rule takes a fiftieth of that
_LOCK = threading.Lock()
_PROGRAM = """
import json, re, signal, sys, time
signal.signal(signal.SIGPROF, signal.SIG_DFL)
for line in sys.stdin:
    source, method, name, seconds = json.loads(line)
    find = getattr(re.compile(source), method)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    started = time.process_time()
    print(json.dumps([bool(find(name)), time.process_time() - started]), flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
"""


class Pattern:
    _overtime = 0.0  # of all patterns together, since a config can spread its cost over any number

    def __init__(self, source: str) -> None:
        if len(source) > limits.PATTERN_LENGTH:
            raise InputError(f"The config's pattern {source!r:.60} is past the limit of {limits.PATTERN_LENGTH:,}.")
        try:
            with _LOCK, warnings.catch_warnings(action="ignore"):  # two threads in it would leave the filter set
                self._compiled = re.compile(source)
        except (re.error, OverflowError, RecursionError) as error:
            raise bad_config(f"the pattern {source!r:.60} is not valid ({error})") from None
        branches = math.prod(piece.count("|") + 1 for piece in re.split("[()]", source))
        self._choices = _FEW_WAYS + 1 if _REPEATED_GROUP.search(source) else branches << len(_OPTION.findall(source))
        self._repeats = len(_REPEAT.findall(_ONE_WAY.sub("", source)))

    def __reduce__(self) -> tuple[type["Pattern"], tuple[str]]:
        return Pattern, (self._compiled.pattern,)

    def match(self, name: str) -> bool:
        return self._find("match", name, self._repeats)

    def search(self, name: str) -> bool:
        return self._find("search", name, self._repeats + 1)

    def _find(self, method: str, name: str, repeats: int) -> bool:
        ways = self._choices * math.comb(len(name) + repeats, repeats)  # each repeat can end anywhere in the name
        if ways <= _FEW_WAYS // 100:
            return bool(getattr(self._compiled, method)(name))
        if ways <= _FEW_WAYS:
            started = time.thread_time()
            found = bool(getattr(self._compiled, method)(name))
            spent = min(time.thread_time() - started, limits.PATTERN_SECONDS / 10)  # more is the cycle collector's
        else:
            with _LOCK:
                self._child = next((child for child in _CHILDREN if child.process.poll() is None), None) or _Child()
                found, spent = self._child.ask(self._compiled.pattern, method, name)
        Pattern._overtime = max(Pattern._overtime + spent - _FAIR_SECONDS, 0)
        if Pattern._overtime >= limits.PATTERN_SECONDS:
            Pattern._overtime = 0
            raise InputError(
                f"The config's pattern {self._compiled.pattern!r:.60} takes too long to match {name:.200}. Simplify it."
            )
        return found


class _Child:
    """Patterns share one, and it ends with the last of them."""

    def __init__(self) -> None:
        command, pipe = [sys.executable, "-I", "-S", "-Wignore", "-c", _PROGRAM], subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        weakref.finalize(self, _end, self.process)
        _CHILDREN.add(self)

    def ask(self, source: str, method: str, name: str) -> tuple[bool, float]:
        """Whether it matches, and the seconds that it took."""
        assert self.process.stdin and self.process.stdout
        try:
            print(json.dumps([source, method, name, limits.PATTERN_SECONDS]), file=self.process.stdin, flush=True)
            found, spent = json.loads(self.process.stdout.readline())
        except (ValueError, BrokenPipeError):
            if self.process.wait() != -signal.SIGPROF:
                raise ResourceError(f"The process that matches the pattern {source!r:.60} has ended.") from None
            return False, math.inf
        except BaseException:  # the answer would be taken for the next question's
            _end(self.process)
            raise
        return found, spent


_CHILDREN = weakref.WeakSet[_Child]()


def _end(process: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
