"""Telling a Hub id from a path."""

import re

_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def is_hub_id(text: str) -> bool:
    """Returns whether a text follows the Hub's rules for org/name, and is not plainly a file's name."""
    if not re.fullmatch(f"{_NAME}/{_NAME}", text, re.ASCII):
        return False
    if "--" in text or ".." in text:
        return False
    return not text.endswith((".git", ".json", ".safetensors"))
