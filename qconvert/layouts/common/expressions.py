"""Regular expressions from a config. One that backtracks without end is refused, since it would hang a loader too.

Loaders use Python's `re`, which cannot be stopped. So a match that might take long is made by the `regex` library,
which has a timeout, on a form of the pattern that it reads and backtracks through as `re` does.
"""

import math
import re
import threading
import time
import warnings
from functools import cached_property
from typing import Any, Literal

from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.layouts.common.config_section import bad_config

_Method = Literal["match", "search"]

_FEW_WAYS = 10_000  # `re` tries this many in about 0.1 ms
_FAIR_SECONDS = 1e-4  # for one match, which as a rule takes a fiftieth of that
_WARNINGS_LOCK = threading.Lock()  # two threads in `catch_warnings` at once would leave its filter set

_REPEATED_GROUP = re.compile(r"\)\s*[*+{]|#")  # a comment could stand between the group and its repeat
_REPEAT_SIGN = re.compile(r"[*+{]")
_ONE_WAY_REPEAT = re.compile(r"(?<!\\)\\[dw][*+]\\\.(?![\s*?{])")  # as in `layers\.\d+\.`, it can only end at the dot
_OPTION_SIGN = re.compile(r"(?<![(*+])\?|\\.\?")
_VERBOSE_FLAG = re.compile(r"\(\?[a-z]*x")
_TOKENS = (
    r"(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\])",
    r"(?P<count>\{(?!\})(?P<least>[0-9]*)(?:,[0-9]*)?\})",
    r"\\N\{[^}]*\}",
    r"\\?.",
)
_TOKEN = re.compile("|".join([r"(?P<comment>\(\?#[^)]*\))", *_TOKENS]), re.DOTALL)
_VERBOSE_TOKEN = re.compile("|".join([r"(?P<comment>\(\?#[^)]*\)|#[^\n]*)", *_TOKENS]), re.DOTALL)


class Pattern:
    """A regular expression that matches as `re` does, and raises InputError where `re` would take too long."""

    # The seconds that matches have taken beyond their fair share. It is one sum for all patterns, since a config can
    # spread its cost over any number of them.
    _overtime = 0.0

    def __init__(self, source: str) -> None:
        self._source = source
        self._compiled = _compile(source)
        self._repeats = len(_REPEAT_SIGN.findall(_ONE_WAY_REPEAT.sub("", source)))
        self._choices = _choices_in(source)

    def __reduce__(self) -> tuple[type["Pattern"], tuple[str]]:
        return Pattern, (self._source,)

    def match(self, name: str) -> bool:
        """Returns whether the pattern matches at the start of the name."""
        if self._has_few_ways(name, self._repeats):
            return self._compiled.match(name) is not None
        return self._find_in_time("match", name)

    def search(self, name: str) -> bool:
        """Returns whether the pattern matches anywhere in the name."""
        if self._has_few_ways(name, self._repeats + 1):  # the choice of where to start is like one more repeat
            return self._compiled.search(name) is not None
        return self._find_in_time("search", name)

    def _has_few_ways(self, name: str, repeats: int) -> bool:
        """Returns whether `re` is sure to be quick, even if each repeat can end anywhere in the name.

        Most patterns are this simple, so a long list of them is compiled once only, and `regex` is never imported.
        """
        return self._choices * math.comb(len(name) + repeats, repeats) <= _FEW_WAYS

    @cached_property
    def _stoppable(self) -> Any:
        return _compile_stoppable(self._source)

    def _find_in_time(self, method: _Method, name: str) -> bool:
        """Matches under a timeout, and charges any time beyond the fair share to the sum of all patterns."""
        find = getattr(self._stoppable, method)
        try:
            # Reading the thread's clock costs more than a usual match, so only a slow one is timed, on a second try.
            is_match = find(name, timeout=_FAIR_SECONDS, concurrent=False) is not None
            seconds = 0.0
        except TimeoutError:
            is_match, seconds = _timed(find, name)
        Pattern._overtime = max(Pattern._overtime + seconds - _FAIR_SECONDS, 0)
        if Pattern._overtime >= limits.PATTERN_SECONDS:
            Pattern._overtime = 0
            raise InputError(
                f"The config's pattern {self._source!r:.60} takes too long to match {name:.200}. Simplify it."
            )
        return is_match


def _timed(find: Any, name: str) -> tuple[bool, float]:
    """Returns whether the name matches, and the seconds that it took, which are infinite if it was stopped."""
    started = time.thread_time()
    try:
        is_match = find(name, timeout=limits.PATTERN_SECONDS, concurrent=False) is not None
    except TimeoutError:
        return False, math.inf
    return is_match, time.thread_time() - started


def _compile(source: str) -> re.Pattern[str]:
    """Compiles a pattern with `re`, whose word on what is valid is also a loader's."""
    if len(source) > limits.PATTERN_LENGTH:
        raise _too_large(source)
    try:
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            return re.compile(source)
    except (re.error, OverflowError, RecursionError) as error:
        raise _invalid(source, error) from None


def _choices_in(source: str) -> int:
    """Returns a bound on the ways through a pattern's alternatives and optional parts, or just too many."""
    if _REPEATED_GROUP.search(source):
        return _FEW_WAYS + 1
    branches = math.prod(piece.count("|") + 1 for piece in re.split("[()]", source))
    options = len(_OPTION_SIGN.findall(source))
    return min(branches << options, _FEW_WAYS + 1)


def _compile_stoppable(source: str) -> Any:
    """Compiles a pattern with `regex`, without the shortcuts that would let it finish where `re` hangs."""
    import regex  # `inspect` has to start quickly

    tokenizer = _VERBOSE_TOKEN if _VERBOSE_FLAG.search(source) else _TOKEN
    tokens = [token for token in tokenizer.finditer(source) if not token["comment"]]
    if _is_too_large_unrolled(tokens):
        raise _too_large(source)
    body = "".join(map(_spelled_for_regex, tokens))
    # A reference to an empty group keeps `regex` from remembering where a repeat has failed. The second alternative
    # never matches, and keeps it from first looking for a letter that the pattern needs.
    try:
        return regex.compile(f"(?:{body})(?P<_end>)(?P=_end)|(?P=_end)!", regex.VERSION0)
    except (regex.error, RecursionError) as error:
        raise _invalid(source, error) from None


def _spelled_for_regex(token: re.Match[str]) -> str:
    """Returns a token of a pattern, spelled so that `regex` treats it as `re` does."""
    text = token[0]
    if text == "{":  # it would open the terms of a fuzzy match
        return r"\{"
    if not token["set"]:
        return text
    text = "[" + text[1:].replace("[:", r"[\x3a")  # it would open a POSIX class
    if text.startswith("[^"):  # `regex` would join it with other alternatives into one set, and `re` tries each
        return f"(?:(?={text}){text})"
    return text


def _is_too_large_unrolled(tokens: list[re.Match[str]]) -> bool:
    """Returns whether the pattern passes the limit on length once `regex` has copied out what each repeat requires."""
    size = 0
    group_starts = []
    last_size = 0  # of the character or group that a repeat here would apply to
    for token in tokens:
        text = token[0]
        if text == "+" or token["count"]:
            copies = 1 if text == "+" else int(token["least"] or 0)
            size += last_size * copies
            last_size *= copies + 1
        elif text == "(":
            group_starts.append(size)
        elif text == ")" and group_starts:
            last_size = size - group_starts.pop()
        elif text.isspace():  # a verbose pattern may have it between a group and its repeat
            size += 1
            last_size += 1
        else:
            size += 1
            last_size = 1
        if size > limits.PATTERN_LENGTH:
            return True
    return False


def _too_large(source: str) -> InputError:
    return InputError(f"The config's pattern {source!r:.60} is past the limit of {limits.PATTERN_LENGTH:,}.")


def _invalid(source: str, error: Exception) -> InputError:
    return bad_config(f"the pattern {source!r:.60} is not valid ({error})")
