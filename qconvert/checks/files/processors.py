"""The configs of a model's image, audio and video processors, against its source's."""

from collections.abc import Iterator
from typing import NamedTuple

from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks.files.config_changes import compare_configs
from qconvert.checks.files.config_defaults import Defaults, defaults_of
from qconvert.checks.files.differences import differing_file, lost_file
from qconvert.errors import Finding
from qconvert.io.json_documents import Json

PROCESSOR_FILE = "processor_config.json"
# transformers 5 keeps each of these inside the processor's config, under one of the keys given.
PREPROCESSOR_KEYS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
_CLASS_KEY_SUFFIX = "or_type"  # as in image_processor_type and feature_extractor_type


class _Processor(NamedTuple):
    file: str
    config: Json


def compare_processors(release: SideDocuments, source: SideDocuments, folder: str) -> Iterator[Finding]:
    """Yields a finding for each processor of a folder that is lost, and for each setting that has changed."""
    processors = _processors_in(release, folder)
    for kind, original in _processors_in(source, folder).items():
        if kind in processors:
            yield from _compare_settings(processors[kind], original.config)
        elif original.config.keys() - {"processor_class"}:
            yield lost_file(original.file)


def _processors_in(documents: SideDocuments, folder: str) -> dict[str, _Processor]:
    """Returns a folder's processors, each by the name of the file that it would have to itself."""
    outer_file = folder + PROCESSOR_FILE
    outer_config = dict(documents.settings(outer_file))
    processors = {}
    for name, keys in PREPROCESSOR_KEYS.items():
        entries = [outer_config.pop(key, None) for key in keys]
        nested_configs = [entry for entry in entries if isinstance(entry, dict)]
        if nested_configs:
            processors[name] = _Processor(outer_file, nested_configs[0])
        elif folder + name in documents.files:
            processors[name] = _Processor(folder + name, documents.settings(folder + name))
    if outer_file in documents.files:
        processors[PROCESSOR_FILE] = _Processor(outer_file, outer_config)
    return processors


def _compare_settings(processor: _Processor, source_config: Json) -> Iterator[Finding]:
    ignored = _rewritten_keys(processor.config, source_config)
    defaults = _class_defaults(processor.config, source_config)
    comparison = compare_configs(_without(processor.config, ignored), _without(source_config, ignored), defaults)
    for change in comparison.changes:
        if change.has_default or not change.is_one_sided:  # saving drops the values that are derived
            yield differing_file(processor.file, str(change))


def _rewritten_keys(config: Json, source_config: Json) -> set[str]:
    """Returns the keys that saving rewrites: it renames classes, and spells a size of one number as its sides."""
    keys = {key for key in config | source_config if key.endswith((_CLASS_KEY_SUFFIX, "_class"))}
    for key, source_value in source_config.items():
        if isinstance(config.get(key), dict) and source_value in config[key].values():
            keys.add(key)
    return keys


def _class_defaults(config: Json, source_config: Json) -> Defaults:
    """Returns the defaults of the class that the configs name. The source's word counts if they disagree."""
    class_names = [value for key, value in (config | source_config).items() if key.endswith(_CLASS_KEY_SUFFIX)]
    class_name = class_names[0] if class_names else source_config.get("processor_class")
    return defaults_of(str(class_name).removesuffix("Fast"))


def _without(config: Json, ignored: set[str]) -> Json:
    return {key: value for key, value in config.items() if key not in ignored and value is not None}
