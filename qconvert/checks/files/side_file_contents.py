"""The files beside the weights: that they are there, are real and parse, and that they mean what the source's do."""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from qconvert.checkpoint.components import PIPELINE_FILE, component_folders
from qconvert.checkpoint.contents import Checkpoint, folder_of
from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks import Checked
from qconvert.checks.files.chat_templates import audit_chat_templates, compare_chat_templates
from qconvert.checks.files.config_changes import compare_configs
from qconvert.checks.files.config_defaults import Defaults, defaults_of
from qconvert.checks.files.differences import differing_file, lost_file
from qconvert.checks.files.processors import compare_processors
from qconvert.checks.files.remote_code import compare_remote_code, find_remote_code
from qconvert.checks.files.tokenizer import audit_tokenizer, compare_tokenizers
from qconvert.checks.files.vocabulary import vocabulary_files
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.report.wording import counted

GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
# What diffusers and sentence-transformers put a pipeline together from.
PIPELINE_FILES = (PIPELINE_FILE, "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
COMPONENT_CONFIGS = ("config.json", "scheduler_config.json")


def check_side_files(checkpoint: Checkpoint, source: Checkpoint | None) -> Checked:
    """Audits a folder's side files and, given a source, compares them with its.

    A conversion only copies them, so it passes its source as `checkpoint`.
    """
    if checkpoint.is_file:
        return Checked(note="a single file has none", ran=False)
    release = SideDocuments(checkpoint)
    code = find_remote_code(release)
    files = [*release.known, *code.files]
    folders = sorted({folder_of(file) for file in release.known})
    findings = [*_unreadable_files(release, files), *_stray_adapter(release)]
    for folder in folders:
        findings += audit_tokenizer(release, folder)
        findings += audit_chat_templates(release, folder)
    if source:
        findings += _compare_side_files(release, SideDocuments(source))
    findings += code.missing
    note = counted(len(files), "file")
    if not any(vocabulary_files(release, folder) for folder in folders):
        note += ", with no tokenizer"
    return Checked(_without_consequences(findings), note)


def _without_consequences(findings: Iterable[Finding]) -> list[Finding]:
    """Keeps only the first finding on a file that is broken or missing. That it differs too need not be said."""
    first_findings: dict[str, Finding] = {}
    kept = []
    for finding in findings:
        first = first_findings.setdefault(finding.subject, finding)
        if first is finding or first.code == FindingCode.SIDE_FILE_DIFFERS:
            kept.append(finding)
    return kept


def _unreadable_files(release: SideDocuments, files: Iterable[str]) -> Iterator[Finding]:
    for folder in release.origin.unreadable:
        problem = "this folder cannot be read"
        effect = "What it holds is missing from the release"
        yield Finding(FindingCode.BROKEN_FILE, folder, problem, effect, "Correct its permissions, or move it away")
    for file in files:
        try:
            release.parsed(file)
        except BrokenCheckpointError as error:
            yield error.finding


def _stray_adapter(release: SideDocuments) -> Iterator[Finding]:
    if ADAPTER_FILE in release.files:
        problem = "a PEFT adapter lies beside the full weights"
        effect = "transformers loads the folder as an adapter"
        yield Finding(FindingCode.ADAPTER, ADAPTER_FILE, problem, effect, "Merge the adapter, or move its files away")


def _compare_side_files(release: SideDocuments, source: SideDocuments) -> Iterator[Finding]:
    components = component_folders(source.origin)
    for folder in sorted({"", *components}):
        yield from compare_chat_templates(release, source, folder)
        yield from compare_tokenizers(release, source, folder)
        yield from compare_processors(release, source, folder)
    yield from _compare_generation_configs(release, source)
    for file in source.known:
        if _describes_pipeline(file, components):
            yield from _compare_pipeline_file(release, source, file)
    yield from compare_remote_code(release, source)


def _describes_pipeline(file: str, components: Collection[str]) -> bool:
    if file in PIPELINE_FILES:
        return True
    return folder_of(file) in components and posixpath.basename(file) in COMPONENT_CONFIGS


def _compare_pipeline_file(release: SideDocuments, source: SideDocuments, file: str) -> Iterator[Finding]:
    if file not in release.files:
        yield lost_file(file)
    elif isinstance(source.get(file), dict):
        for change in compare_configs(release.settings(file), source.settings(file)).changes:
            if change.has_default or not change.is_added:
                yield differing_file(file, str(change))
    elif _listed_modules(release.get(file)) != _listed_modules(source.get(file)):
        yield differing_file(file, "it lists other modules than the source's")


def _listed_modules(modules: Any) -> Any:
    """Returns the folder and the bare class name of each entry of a `modules.json`, or any other document as it is.

    The class's package is left out, since sentence-transformers moves its classes from one version to the next.
    """
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        return modules
    return [(module.get("path"), str(module.get("type")).rpartition(".")[2]) for module in modules]


def _compare_generation_configs(release: SideDocuments, source: SideDocuments) -> Iterator[Finding]:
    if GENERATION_FILE not in release.files and GENERATION_FILE not in source.files:
        return
    defaults = defaults_of("GenerationConfig")
    settings = _generation_settings(release, defaults)
    source_settings = _generation_settings(source, defaults)
    for change in compare_configs(settings, source_settings, defaults).changes:
        if GENERATION_FILE not in release.files:
            yield lost_file(GENERATION_FILE)
        # Saving a model fills in the special tokens that its config has by default, or that its tokenizer names.
        elif not (change.is_added and change.key.endswith("token_id")):
            yield differing_file(GENERATION_FILE, str(change))


def _generation_settings(documents: SideDocuments, defaults: Defaults) -> Json:
    """Returns the settings of generation that are not null. With no file of their own, the model's config has them."""
    if GENERATION_FILE in documents.files:
        return {key: value for key, value in documents.settings(GENERATION_FILE).items() if value is not None}
    config = documents.checkpoint.config
    settings: Json = {}
    for level in (config.get("text_config"), config):
        if isinstance(level, dict):
            settings |= {key: value for key, value in level.items() if key in defaults.values and value is not None}
    return settings
