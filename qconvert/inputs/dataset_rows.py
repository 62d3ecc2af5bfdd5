"""The forms that a data set's row takes: text, a chat, an instruction and its answer, or a prompt and completion."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.io.json_documents import Json

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_TEXT_FIELDS = ("text", "content")
_SYSTEM_FIELDS = ("system", "system_prompt")
_QUESTION_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "context")
_ANSWER_FIELDS = ("completion", "output", "response", "answer", "chosen", "solution", "targets")
_FIELDS = {*_CHAT_FIELDS, *_TEXT_FIELDS, *_QUESTION_FIELDS, *_ANSWER_FIELDS}
# ShareGPT's speakers, by the roles that chat templates know.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


class Document(NamedTuple):
    """One text or one chat from the file of --text."""

    label: str
    content: str | list[Json]  # text, or messages for a chat template
    needs_template: bool = False  # its row was written for one, so `plain` does not stand in for it

    @property
    def plain(self) -> str:
        """The document as plain text, with a line for each message."""
        if isinstance(self.content, str):
            return self.content
        return "\n".join(message["content"] for message in self.content if message["content"])

    @property
    def characters(self) -> int:
        return len(self.plain)


def has_text_fields(names: Iterable[str]) -> bool:
    """Returns whether any of these column or field names is one that is known to hold text."""
    return any(name.strip().lower() in _FIELDS for name in names)


def is_turn(value: object) -> bool:
    """Returns whether a value is one message of a chat, in OpenAI's form or ShareGPT's."""
    if not isinstance(value, dict):
        return False
    return _is_message(value) or ("from" in value and "value" in value)


def _is_message(value: Json) -> bool:
    return "role" in value and ("content" in value or "tool_calls" in value)


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def documents_of(row: object, label: str) -> Iterator[Document]:
    """Yields a row's document, or none if the row is null or blank. An object that wraps rows gives one for each."""
    if isinstance(row, list) and not _is_chat(row):
        for member in row:
            yield from documents_of(member, label)
        return
    fields = _fields_of(row, label)
    wrapped = _wrapped_rows(fields)
    if wrapped:
        yield from documents_of(wrapped, label)
        return
    if fields and not has_text_fields(fields):
        some_names = ", ".join(repr(name) for name in list(fields)[:5])
        raise InputError(
            f"The row at {label} has no field that holds text, only {some_names:.200}. Name it `text`, or give "
            "`messages`, `conversations`, `instruction` and `output`, or `prompt` and `completion`."
        )
    document = _document(fields, label)
    try:
        json.dumps(document.content, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"The row at {label} has half of a surrogate pair, which is no text. Correct it.") from None
    if document.plain.strip():
        yield document


def _fields_of(row: object, label: str) -> Json:
    """Returns a row as an object whose field names are in lower case."""
    if row is None:
        return {}
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list):
        return {"messages": row}
    if isinstance(row, dict):
        return {str(name).strip().lower(): value for name, value in row.items()}
    raise InputError(f"The row at {label} is {row!r:.40}. Give an object or a string.")


def _wrapped_rows(fields: Json) -> list[object]:
    """Returns the rows of a whole data set that is one object, as `{"data": [...]}` or `{"text": [...]}` is."""
    if isinstance(fields.get("text"), list) and not any(fields.get(name) for name in _CHAT_FIELDS):
        return list(fields["text"])
    if has_text_fields(fields):
        return []
    lists = [value for value in fields.values() if isinstance(value, list)]
    return [rows for rows in lists if any(isinstance(row, dict) for row in rows)]


def _document(fields: Json, label: str) -> Document:
    """Returns a row's chat if it has one, or else its text, or else its question and answer."""
    # A data set that joins several forms has nulls in the fields of the others.
    fields = {name: value for name, value in fields.items() if value not in (None, "", [])}
    for name in _CHAT_FIELDS:
        if name in fields:
            messages = _with_system(_chat(fields[name], f"`{name}` at {label}"), fields)
            return Document(label, messages, needs_template=name == "messages")
    for name in _TEXT_FIELDS:
        if name in fields:
            return Document(label, _text(fields[name], f"`{name}` at {label}"))
    questions = [fields[name] for name in _QUESTION_FIELDS if name in fields]
    answers = [fields[name] for name in _ANSWER_FIELDS if name in fields]
    answer = answers[0] if answers else ""
    if not questions and isinstance(answer, str):  # many templates refuse a chat that the assistant opens
        return Document(label, answer)
    is_completion = (fields.keys() & _FIELDS) <= {"prompt", "completion"}
    if is_completion and all(isinstance(part, str) for part in (*questions, answer)):
        return Document(label, _continued("".join(questions), answer))
    return Document(label, _with_system(_exchange(questions, answer, label), fields))


def _continued(prompt: str, completion: str) -> str:
    """Joins a prompt and its completion. Trainers run such a pair as one text, with no chat template."""
    is_apart = not prompt or not completion or prompt[-1].isspace() or completion[0].isspace()
    return prompt + completion if is_apart else f"{prompt}\n{completion}"


def _exchange(questions: list[object], answer: object, label: str) -> list[Json]:
    """Returns the messages of a question and its answer, either of which may be a chat itself."""
    place = f"The row at {label}"
    answered = _chat(answer, place) if _is_chat(answer) else [{"role": "assistant", "content": _text(answer, place)}]
    if any(message["role"] == "user" for message in answered):  # a preference row's `chosen` repeats the prompt
        return answered
    if questions and _is_chat(questions[0]):
        asked = _chat(questions[0], place)
    else:
        question_text = "\n\n".join(_text(question, place) for question in questions)
        asked = [{"role": "user", "content": question_text}]
    return [message for message in (*asked, *answered) if message["content"]]


def _with_system(messages: list[Json], fields: Json) -> list[Json]:
    """Puts the row's system prompt before its messages, unless they start with one."""
    if not messages or messages[0]["role"] == "system":
        return messages
    for name in _SYSTEM_FIELDS:
        if isinstance(fields.get(name), str):
            return [{"role": "system", "content": fields[name]}, *messages]
    return messages


def _chat(turns: object, place: str) -> list[Json]:
    """Returns a chat as messages in OpenAI's form. `place` is where it stands, for an error's message."""
    if isinstance(turns, str):  # as a table's cell holds it
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            turns = None
    if not isinstance(turns, list) or not all(turn is None or is_turn(turn) for turn in turns):
        raise InputError(f"{place} is not a list of messages, each with `role` and `content`, or `from` and `value`.")
    return [_message(turn, place) for turn in turns if turn is not None]


def _message(turn: Json, place: str) -> Json:
    """Returns one turn in OpenAI's form, with its content as text."""
    if _is_message(turn):
        # Templates ask whether a field such as `tool_calls` is there, and exports fill absent ones with null.
        present = {name: value for name, value in turn.items() if value is not None}
        return present | {"role": turn["role"], "content": _text(turn.get("content"), place)}
    speaker = str(turn["from"]).strip().lower()
    return {"role": _ROLES.get(speaker, speaker), "content": _text(turn["value"], place)}


def _text(value: object, place: str) -> str:
    """Returns a field's value as text. Of a list of parts, as a multimodal message has, only the text counts."""
    if value is None:
        return ""
    if isinstance(value, str | int | float):
        return str(value)
    if isinstance(value, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in value)
        return "\n".join(part for part in parts if isinstance(part, str))
    raise InputError(f"{place} has an object where text belongs. Give a string.")
