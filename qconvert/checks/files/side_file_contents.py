"""The files beside the weights: that they are there, are real and parse, and that they mean what the source's do."""

import ast
import posixpath
from collections.abc import Iterator
from typing import Any

from qconvert.checkpoint.components import PIPELINE_FILE, component_folders
from qconvert.checkpoint.contents import Checkpoint, folder_of
from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks import Checked
from qconvert.checks.files.config_changes import changes
from qconvert.checks.files.config_defaults import defaults_of
from qconvert.checks.files.tokenizer import audit_tokenizer, compare_tokenizers, differs, lost, vocabularies
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.models.census import architectures
from qconvert.report.wording import counted

GENERATION, PROCESSOR, ADAPTER = "generation_config.json", "processor_config.json", "adapter_config.json"
# transformers 5 keeps each of these inside the processor's config, under one of the names given.
PREPROCESSORS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
PIPELINES = (PIPELINE_FILE, "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def check_side_files(checkpoint: Checkpoint, source: Checkpoint | None) -> Checked:
    """A conversion copies them, so it checks its source's."""
    if checkpoint.is_file:
        return Checked(note="a single file has none", ran=False)
    own = SideDocuments(checkpoint)
    code, unfound = _remote_code(own)
    findings = [*_broken(own, [*own.known, *code]), *_adapter(own)]
    for folder in sorted(set(map(folder_of, own.known))):
        findings += audit_tokenizer(own, folder)
    # One denoiser that was taken out of its pipeline has none of the pipeline's files.
    if source and not source.is_file and bool(source.root) == bool(checkpoint.root):
        findings += _compare(own, SideDocuments(source))
    first: dict[str, Finding] = {}  # a file that is broken or missing differs too, which need not be said
    findings = [
        each
        for each in (*findings, *unfound)
        if first.setdefault(each.subject, each) is each or first[each.subject].code == FindingCode.SIDE_FILE_DIFFERS
    ]
    has_tokenizer = any(vocabularies(own, folder) for folder in set(map(folder_of, own.known)))
    return Checked(findings, counted(len(own.known) + len(code), "file") + ", with no tokenizer" * (not has_tokenizer))


def _broken(own: SideDocuments, files: list[str]) -> Iterator[Finding]:
    for folder in own.origin.unreadable:
        problem, effect = "this folder cannot be read", "What it holds is missing from the release"
        yield Finding(FindingCode.BROKEN_FILE, folder, problem, effect, "Correct its permissions, or move it away")
    for file in files:
        try:
            own.parsed(file)
        except BrokenCheckpointError as error:
            yield error.finding


def _adapter(own: SideDocuments) -> Iterator[Finding]:
    if ADAPTER in own.files:
        problem, effect = "a PEFT adapter lies beside the full weights", "transformers loads the folder as an adapter"
        yield Finding(FindingCode.ADAPTER, ADAPTER, problem, effect, "Merge the adapter, or move its files away")


def _remote_code(own: SideDocuments) -> tuple[list[str], list[Finding]]:
    """The files that configs name, with those that they import, and a finding for each that is not there."""
    configs = {file: own.settings(file) for file in own.known if file.endswith("config.json")}
    configs |= {part.config_file or "": part.config for part in own.checkpoint.parts}
    wanted = [(folder_of(file), module, file) for file, config in configs.items() for module in _modules(config)]
    found, findings = dict[str, None](), []
    # transformers runs its own code for an architecture that it has, unless it is told to trust the folder's.
    is_native = str(own.checkpoint.config.get("model_type")) in architectures()
    for folder, module, named_by in wanted:
        path = posixpath.normpath(folder + module.replace(".", "/"))
        file = next(filter(own.files.__contains__, (f"{path}.py", f"{path}/__init__.py")), None)
        if file is None:
            problem, effect = f"{named_by} needs this code, and it is missing", "Loading with trust_remote_code fails"
            severity: Any = "warning" if is_native else "error"
            findings.append(Finding(FindingCode.MISSING_FILE, f"{path}.py", problem, effect, "Restore it", severity))
        elif file not in found:
            found[file] = None
            imports = (node for node in getattr(own.get(file), "body", ()) if isinstance(node, ast.ImportFrom))
            wanted += [(folder_of(file), node.module, file) for node in imports if node.level == 1 and node.module]
    return list(found), findings


def _modules(config: Json) -> Iterator[str]:
    """Of `auto_map`, but for those that lie in another repository."""
    entries = config.get("auto_map")
    for entry in entries.values() if isinstance(entries, dict) else [entries]:
        for name in entry if isinstance(entry, list) else [entry]:
            if isinstance(name, str) and "." in name and "--" not in name:
                yield name.rpartition(".")[0]


def _compare(own: SideDocuments, theirs: SideDocuments) -> Iterator[Finding]:
    components = component_folders(theirs.origin)
    for folder in sorted({"", *components}):
        yield from compare_tokenizers(own, theirs, folder)
        yield from _compare_processors(own, theirs, folder)
    yield from _compare_generation(own, theirs)
    for file in theirs.known:
        name = posixpath.basename(file)
        if file in PIPELINES or (folder_of(file) in components and name in ("config.json", "scheduler_config.json")):
            if file not in own.files:
                yield lost(file)
            elif isinstance(theirs.get(file), dict):
                found = changes(own.settings(file), theirs.settings(file))[0]
                yield from (differs(file, str(each)) for each in found if each.has_default or not each.is_added)
            elif _listed_modules(own.get(file)) != _listed_modules(theirs.get(file)):
                yield differs(file, "it lists other modules than the source's")
    for file in _remote_code(theirs)[0]:
        if file not in own.files:
            yield from [lost(file)] if any(map(any, map(_modules, _configs_beside(own, file)))) else []
        elif own.get(file) and theirs.get(file) and not _same_code(own, theirs, file):
            yield differs(file, "its code is not the source's")


def _configs_beside(own: SideDocuments, file: str) -> Iterator[Json]:
    """A release whose configs name no code needs none."""
    yield own.checkpoint.config
    yield from (
        own.settings(each) for each in own.known if each.endswith("config.json") and file.startswith(folder_of(each))
    )


def _same_code(own: SideDocuments, theirs: SideDocuments, file: str) -> bool:
    return own.content(file) == theirs.content(file) or ast.dump(own.parsed(file)) == ast.dump(theirs.parsed(file))


def _listed_modules(modules: Any) -> Any:
    """sentence-transformers moves its classes from one version to the next."""
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        return modules
    return [(each.get("path"), str(each.get("type")).rpartition(".")[2]) for each in modules]


def _compare_generation(own: SideDocuments, theirs: SideDocuments) -> Iterator[Finding]:
    """With no file of its own, a model generates as its config says."""
    if GENERATION not in own.files | theirs.files:
        return
    defaults = defaults_of("GenerationConfig")

    def settings(side: SideDocuments) -> Json:
        if GENERATION in side.files:
            return side.settings(GENERATION)
        levels = (side.checkpoint.config.get("text_config"), side.checkpoint.config)
        stated = (item for level in levels if isinstance(level, dict) for item in level.items())
        return {key: value for key, value in stated if key in defaults.values and value is not None}

    ours, source = (
        {key: value for key, value in settings(side).items() if value is not None} for side in (own, theirs)
    )
    for change in changes(ours, source, defaults)[0]:
        if GENERATION not in own.files:
            yield lost(GENERATION)
        # Saving a model fills in the special tokens that its config has by default, or that its tokenizer names.
        elif not (change.is_added and change.key.endswith("token_id")):
            yield differs(GENERATION, str(change))


def _compare_processors(own: SideDocuments, theirs: SideDocuments, folder: str) -> Iterator[Finding]:
    ours, source = _processors(own, folder), _processors(theirs, folder)
    for kind, (file, config) in source.items():
        if kind not in ours:
            yield from [lost(file)] if config.keys() - {"processor_class"} else []
            continue
        file, held = ours[kind]
        classes = (str(value) for key, value in (held | config).items() if key.endswith("or_type"))
        defaults = defaults_of(next(classes, str(config.get("processor_class"))).removesuffix("Fast"))
        # A size that is one number is saved again as its sides. Classes are renamed, and derived values are dropped.
        skipped = {key for key in config if isinstance(held.get(key), dict) and config[key] in held[key].values()}
        skipped |= {key for key in held | config if key.endswith(("or_type", "_class"))}
        mine, other = ({k: v for k, v in each.items() if k not in skipped and v is not None} for each in (held, config))
        for change in changes(mine, other, defaults)[0]:
            if change.has_default or not change.is_one_sided:
                yield differs(file, str(change))


def _processors(side: SideDocuments, folder: str) -> dict[str, tuple[str, Json]]:
    """Each one's file and settings, by the file that it would have to itself."""
    outer, found = dict(side.settings(folder + PROCESSOR)), {}
    for name, keys in PREPROCESSORS.items():
        if nested := [part for key in keys if isinstance(part := outer.pop(key, None), dict)]:
            found[name] = folder + PROCESSOR, nested[0]
        elif folder + name in side.files:
            found[name] = folder + name, side.settings(folder + name)
    return found | ({PROCESSOR: (folder + PROCESSOR, outer)} if folder + PROCESSOR in side.files else {})
