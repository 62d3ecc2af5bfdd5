"""Reading the start of a large JSON file a value at a time, so that the rest is neither parsed nor held."""

import json
import re
from typing import IO, Any

from qconvert.io.json_documents import Json

READ_STEP = 1 << 16  # characters
_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep each one's byte order mark
_NUMBER_TAIL = len("e-")  # the most of an unfinished number that the decoder leaves unread


class InvalidJsonError(ValueError):
    """The next value is not valid JSON. The message is the decoder's."""


class ValueTooLongError(ValueError):
    """The next value is longer than the stream's limit."""


class JsonStream:
    """A position in a text file, from which `json` decodes one value of at most `limit` characters at a time."""

    def __init__(self, file: IO[str], limit: int) -> None:
        self.line = 1  # the number of the line that the position is on
        self._file = file
        self._limit = limit
        self._buffer = ""
        self._position = 0
        self._decoder = json.JSONDecoder(strict=False)

    def peek(self) -> str:
        """Moves past any spaces and commas, and returns the next character, or "" at the end of the file."""
        while True:
            separators = _SEPARATORS.match(self._buffer, self._position)
            assert separators
            self._advance(separators.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, punctuation: str) -> bool:
        """Moves past the next character if it is this one, and returns whether it was."""
        if self.peek() != punctuation:
            return False
        self._advance(self._position + 1)
        return True

    def value(self) -> Any:
        """Returns the next value, and moves past it."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # Only an error on the buffer's last line can come from a value that has not been read to its end.
                may_be_cut = error.msg.startswith("Unterminated") or self._buffer.find("\n", error.pos) < 0
                if may_be_cut and self._read_more():
                    continue
                raise InvalidJsonError(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise InvalidJsonError(str(error)) from None
            may_go_on = isinstance(value, int | float) and len(self._buffer) - end <= _NUMBER_TAIL
            if may_go_on and self._read_more():
                continue
            self._advance(end)
            return value

    def members_before(self, last_key: str) -> Json:
        """Returns the members of the next object that come before `last_key`, or all if it has no such key."""
        if not self.take("{"):
            raise InvalidJsonError("Expecting an object")
        members = {}
        while not self.take("}"):
            key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise InvalidJsonError("Expecting a key and a colon")
            if key == last_key:
                break
            members[key] = self.value()
        return members

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is buffered of the present value. At the end of the file, returns False and changes nothing."""
        unparsed = self._buffer[self._position :]
        room = self._limit - len(unparsed)
        if room <= 0:
            raise ValueTooLongError
        step = max(len(unparsed), READ_STEP)
        more = self._file.read(min(step, room))
        if not more:
            return False
        self._buffer = unparsed + more
        self._position = 0
        return True
