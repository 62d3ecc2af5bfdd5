"""Telling a Hub id from a path."""

import re

_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def is_hub_id(text: str) -> bool:
    """By the Hub's rules for org/name, less what is plainly a file's name."""
    well_formed = re.fullmatch(f"{_NAME}/{_NAME}", text, re.ASCII) and not re.search(r"--|\.\.", text)
    return bool(well_formed) and not text.endswith((".git", ".json", ".safetensors"))
