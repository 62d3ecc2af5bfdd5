"""The text for a model that is too large to write its own: Python's language reference, from the standard library."""

from itertools import zip_longest
from pydoc_data.topics import topics

from qconvert.inputs.text_file import CHARACTERS_A_TOKEN, Document

# The topics take turns, with about so many characters each, so that even a few tokens cover several.
_PASSAGE_CHARACTERS = 1500
# The scale search was tuned on these, so nothing is judged on them.
_TUNED_ON = ("objects", "execmodel")


def text_to_judge_on(tokens: int) -> list[Document]:
    """Returns enough passages for so many tokens, or all that there are. `text_to_fit_to` has none of them."""
    return _documents(_passages()[0::2], tokens)


def text_to_fit_to(tokens: int) -> list[Document]:
    return _documents(_passages()[1::2], tokens)


def _documents(passages: list[str], tokens: int) -> list[Document]:
    text = "\n\n".join(passages)
    return [Document("Python's language reference", text[: tokens * CHARACTERS_A_TOKEN])]


def _passages() -> list[str]:
    """Returns each topic's first passage, then each one's second, and so on. Some topics repeat others' paragraphs."""
    seen_paragraphs = set()
    by_topic = []
    for name in sorted(topics.keys() - set(_TUNED_ON)):
        passages = [""]
        for lines in topics[name].split("\n\n"):
            paragraph = " ".join(lines.split())
            if paragraph in seen_paragraphs:
                continue
            seen_paragraphs.add(paragraph)
            if len(passages[-1]) >= _PASSAGE_CHARACTERS:
                passages.append("")
            passages[-1] += f"{paragraph}\n"
        by_topic.append(passages)
    in_turns = []
    for turn in zip_longest(*by_topic):
        in_turns += [passage.strip() for passage in turn if passage]
    return in_turns
