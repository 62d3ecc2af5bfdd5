"""A folder's tokenizer as a whole. Each version of transformers saves it in other files and other words."""

from collections.abc import Iterator

from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks.files.differences import differing_file, lost_file
from qconvert.checks.files.tokenizer_settings import (
    ADDED_TOKENS,
    FAST_TOKENIZER,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    TokenizerSetup,
    added_token_difference,
    setting_differences,
)
from qconvert.checks.files.tokenizer_steps import limit_differences
from qconvert.checks.files.vocabulary import MERGES, compare_vocabularies, is_same_file, vocabulary_files
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode

CLASSES_WITHOUT_VOCABULARY = ("ByT5", "Canine", "Perceiver", "Dia")  # these read bytes or characters


def audit_tokenizer(release: SideDocuments, folder: str) -> Iterator[Finding]:
    """Yields a finding if a folder has the other files of a tokenizer, and no vocabulary."""
    config = release.settings(folder + TOKENIZER_CONFIG)
    class_name = config.get("tokenizer_class")
    has_usual_class = bool(class_name) and not str(class_name).startswith(CLASSES_WITHOUT_VOCABULARY)
    needs_vocabulary = (has_usual_class and "auto_map" not in config) or folder + MERGES in release.files
    if needs_vocabulary and not vocabulary_files(release, folder):
        problem = "the tokenizer's vocabulary is missing"
        effect = "The tokenizer fails to load, or knows no words"
        mend = "Restore it from the model's source"
        yield Finding(FindingCode.MISSING_FILE, folder + FAST_TOKENIZER, problem, effect, mend)


def compare_tokenizers(release: SideDocuments, source: SideDocuments, folder: str) -> Iterator[Finding]:
    """Yields a finding for each way in which a folder's tokenizer would treat text otherwise than the source's."""
    source_files = vocabulary_files(source, folder)
    if source_files and _is_copy(release, source, folder):  # as in a conversion, which then need not parse the source's
        return
    have_vocabularies = bool(source_files and vocabulary_files(release, folder))
    if have_vocabularies:
        yield from compare_vocabularies(release, source, folder)
    elif source_files:
        yield lost_file(source_files[0])
    config_file = folder + TOKENIZER_CONFIG
    if config_file in source.files and config_file not in release.files:
        yield lost_file(config_file)
    elif have_vocabularies:
        yield from _compare_setups(release, source, folder)


def _is_copy(release: SideDocuments, source: SideDocuments, folder: str) -> bool:
    """Whether both sides have the same tokenizer files, with the same bytes."""
    files = {*vocabulary_files(release, folder), *vocabulary_files(source, folder)}
    for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, MERGES):
        if folder + name in release.files or folder + name in source.files:
            files.add(folder + name)
    return all(is_same_file(release, source, file) for file in files)


def _compare_setups(release: SideDocuments, source: SideDocuments, folder: str) -> Iterator[Finding]:
    """Compares all but the vocabularies: truncation and padding, added tokens, the class and its settings."""
    config_file = folder + TOKENIZER_CONFIG
    fast_file = folder + FAST_TOKENIZER
    class_name = release.settings(config_file).get("tokenizer_class")
    source_class_name = source.settings(config_file).get("tokenizer_class")
    fallback_class = str(class_name or source_class_name or "")
    setup = TokenizerSetup(release, folder, fallback_class)
    original = TokenizerSetup(source, folder, fallback_class)
    if setup.fast:
        for problem in limit_differences(setup.fast, original.fast):
            yield differing_file(fast_file, problem)
    if token_problem := added_token_difference(setup, original):
        is_in_fast_file = setup.fast and setup.added_in_fast_file != original.added_in_fast_file
        yield differing_file(fast_file if is_in_fast_file else config_file, token_problem)
    for problem in setting_differences(setup, original):
        yield differing_file(config_file, problem)
