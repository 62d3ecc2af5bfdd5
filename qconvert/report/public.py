"""The record as it may be published: in a model's folder, or as a page."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath

from qconvert.io.json_documents import Json
from qconvert.plan.files.copied_files import UNUSED_NOTE, SideFiles

_PATH_START = re.compile(r"(?<![\w./:~*-])(?:~|\.\.)?/")
_FINDING_TEXTS = ("subject", "problem", "effect", "mend")


def stored_record(record: Json, sides: SideFiles) -> Json:
    """For the output's own report, which does not even name the files that were left out as possibly private."""
    notes = [note for note in record["notes"] if not note.startswith(UNUSED_NOTE)]
    left_out = [file for file in record["left_out"] if file not in sides.unused]
    return public_record(record | {"notes": notes, "left_out": left_out})


def public_record(record: Json) -> Json:
    """A copy that keeps no more of a local path than its last name."""
    variants = record["summary"].get("variants", ())
    names = _short_names([each["name"] for each in variants])

    def shortened(words: str) -> str:
        for name, short in names.items():
            if words.startswith(f"{name}: "):
                return short + without_folders(words.removeprefix(name))
        return without_folders(words)

    public = dict(record)
    public["notes"] = list(map(shortened, record["notes"]))
    public["findings"] = [each | {key: shortened(each[key]) for key in _FINDING_TEXTS} for each in record["findings"]]
    public["loads"] = [each | {"reason": shortened(each["reason"])} for each in record["loads"]]
    if variants:
        public["summary"] = record["summary"] | {
            "variants": [each | {"name": names[each["name"]]} for each in variants]
        }
    if "error" in record:
        public["error"] = record["error"] | {"message": shortened(record["error"]["message"])}
    if output := record.get("run", {}).get("output"):
        public["run"] = record["run"] | {"output": PurePath(os.path.abspath(output)).name}
    return public


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """For each local path, as few of its last names as tell them all apart. A Hub id stays."""
    paths = {name: PurePath(os.path.abspath(name)).parts for name in names if os.path.exists(name)}
    count = 1
    while len({parts[-count:] for parts in paths.values()}) < len(set(paths.values())):
        count += 1
    return {name: str(PurePath(*paths[name][-count:])) if name in paths else name for name in names}


def without_folders(words: str) -> str:
    """Drops the folders of this machine from each path. They are known by existing, so spaces in them do no harm."""
    kept = []
    position = 0
    while start := _PATH_START.search(words, position):
        end = start.end()
        while (slash := words.find("/", end)) > end and os.path.isdir(os.path.expanduser(words[start.start() : slash])):
            if not words[slash + 1 : slash + 2].strip(" :.,"):  # the last name is a folder's
                break
            end = slash + 1
        is_local = end > start.end()
        kept.append(words[position : start.start() if is_local else end])
        position = end
    return "".join(kept) + words[position:]
