"""A conversion's configs and lesser cards, rewritten where they hold a local path or a token."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from qconvert.checkpoint.allow_list import CARD, is_config
from qconvert.checkpoint.file_references import read_small
from qconvert.checkpoint.local_paths import loaded_paths, public_config, public_text
from qconvert.checkpoint.side_files import CARD_FILE
from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json, dump_json, parse_json
from qconvert.io.origin import Origin
from qconvert.plan.conversion import Conversion


def scrubbed(conversion: Conversion) -> Conversion:
    """Returns the conversion with no local path or token in its documents. A file that has none is copied as it is."""
    origin = conversion.source.origin
    sides = conversion.sides
    if conversion.source.is_file:
        return conversion
    plans = []
    configs: dict[str, Json] = {}
    changed = []
    for plan in conversion.plans:
        file = plan.source.config_file or "config.json"
        configs[file] = public_config(plan.config)
        plans.append(replace(plan, config=configs[file], side_configs=public_config(plan.side_configs)))
        if configs[file] != plan.config:
            changed.append(file)
    documents = {}
    for file in sides.copies:
        name = posixpath.basename(file)
        if is_config(name) and file not in sides.included:
            with suppress(InputError):  # the gate reports a broken one
                config = parse_json(read_small(origin, file), file)
                configs[file] = public_config(config)
                if dump_json(configs[file]) != dump_json(config):
                    documents[file] = dump_json(configs[file])
        elif CARD.fullmatch(name) and file != CARD_FILE and not origin.revision:
            written = read_small(origin, file).decode(errors="surrogateescape")
            if public_text(written) != written:
                documents[file] = public_text(written).encode(errors="surrogateescape")
    notes = list(sides.notes)
    if changed or documents:
        notes.append(f"Local paths or tokens are taken out of: {', '.join([*changed, *documents])}.")
    sides = replace(sides, notes=notes, findings=[*sides.findings, *_needed_paths(origin, configs)])
    return replace(conversion, plans=plans, sides=sides, documents={**conversion.documents, **documents})


def _needed_paths(origin: Origin, configs: dict[str, Json]) -> Iterator[Finding]:
    """Taking out such a path would break the model. One that came from the Hub was published there already."""
    for file, config in configs.items():
        for key in loaded_paths(config):
            problem = f"its {key} is a local path, from which loaders take a part of the model"
            effect = "The release shows that path, and loads only where it exists"
            mend = "Put a Hub id there, or pass --waive local-path"
            yield Finding(
                FindingCode.LOCAL_PATH, file, problem, effect, mend, "warning" if origin.revision else "error"
            )
