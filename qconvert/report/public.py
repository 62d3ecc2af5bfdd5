"""The record as it may be published: in a model's folder, or as a page."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from qconvert.io.json_documents import Json
from qconvert.plan.files.copied_files import UNUSED_NOTE, SideFiles

_PATH_START = re.compile(r"(?<![\w./:~*-])(?:~|\.\.)?/")
_FINDING_TEXTS = ("subject", "problem", "effect", "mend")


def stored_record(record: Json, sides: SideFiles) -> Json:
    """Returns the record for an output's folder. It does not even name the files left out as possibly private."""
    notes = [note for note in record["notes"] if not note.startswith(UNUSED_NOTE)]
    left_out = [file for file in record["left_out"] if file not in sides.unused]
    return public_record(record | {"notes": notes, "left_out": left_out})


def public_record(record: Json) -> Json:
    """Returns a copy of the record that keeps no more of a local path than its last name."""
    variants = record["summary"].get("variants", ())
    short_names = _short_names([variant["name"] for variant in variants])

    def with_public_texts(entry: Json, keys: Sequence[str]) -> Json:
        return entry | {key: _public_text(entry[key], short_names) for key in keys}

    public = dict(record)
    public["notes"] = [_public_text(note, short_names) for note in record["notes"]]
    public["findings"] = [with_public_texts(finding, _FINDING_TEXTS) for finding in record["findings"]]
    public["loads"] = [with_public_texts(verdict, ["reason"]) for verdict in record["loads"]]
    if variants:
        renamed = [variant | {"name": short_names[variant["name"]]} for variant in variants]
        public["summary"] = record["summary"] | {"variants": renamed}
    if reference := record.get("options", {}).get("reference"):
        public["options"] = record["options"] | {"reference": PurePath(reference).name}
    if "error" in record:
        public["error"] = with_public_texts(record["error"], ["message"])
    if output := record.get("run", {}).get("output"):
        public["run"] = record["run"] | {"output": PurePath(os.path.abspath(output)).name}
    return public


def _public_text(text: str, short_names: Mapping[str, str]) -> str:
    """Drops local folders from a text. If it starts with the name of a variant, that becomes its short name."""
    for name, short_name in short_names.items():
        if text.startswith(f"{name}: "):
            return short_name + without_folders(text.removeprefix(name))
    return without_folders(text)


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """Shortens each local path to as few of its last names as tell them all apart. A Hub id stays as it is."""
    paths = {name: PurePath(os.path.abspath(name)).parts for name in names if os.path.exists(name)}
    distinct_paths = set(paths.values())
    count = 1
    while len({parts[-count:] for parts in distinct_paths}) < len(distinct_paths):
        count += 1
    short_names = {name: name for name in names}
    for name, parts in paths.items():
        short_names[name] = str(PurePath(*parts[-count:]))
    return short_names


def without_folders(text: str) -> str:
    """Drops this machine's folders from each path in a text. They are known by existing, so spaces do no harm."""
    kept = []
    position = 0
    while root := _PATH_START.search(text, position):
        end = _end_of_folders(text, root)
        has_local_folders = end > root.end()
        kept.append(text[position : root.start() if has_local_folders else end])
        position = end
    return "".join(kept) + text[position:]


def _end_of_folders(text: str, root: re.Match[str]) -> int:
    """Returns the index just past the existing folders of the path that starts at `root`, but for its last name."""
    end = root.end()
    while True:
        slash = text.find("/", end)
        if slash <= end or not os.path.isdir(os.path.expanduser(text[root.start() : slash])):
            return end
        is_last_name = not text[slash + 1 : slash + 2].strip(" :.,")
        if is_last_name:
            return end
        end = slash + 1
