"""A tokenizer's vocabulary and merges against its source's, in whichever files each side keeps them."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.contents import folder_of
from qconvert.checkpoint.loader_documents import VOCABULARY, SideDocuments
from qconvert.checks.files.config_changes import shown
from qconvert.checks.files.differences import differing_file, lost_file
from qconvert.checks.files.tokenizer_settings import FAST_TOKENIZER, TOKENIZER_CONFIG
from qconvert.checks.files.tokenizer_steps import behaviour_difference
from qconvert.errors import BrokenCheckpointError, Finding

MERGES = "merges.txt"
_OTHER_MERGES = "its merges are not the source's"


def vocabulary_files(documents: SideDocuments, folder: str) -> list[str]:
    """Returns the files of a folder that may hold a vocabulary, with `tokenizer.json` first, as loaders prefer it."""
    in_folder = [file for file in documents.known if folder_of(file) == folder]
    files = [file for file in in_folder if VOCABULARY.fullmatch(posixpath.basename(file))]
    return sorted(files, key=lambda file: file != folder + FAST_TOKENIZER)


def is_same_file(release: SideDocuments, source: SideDocuments, file: str) -> bool:
    """Whether both sides have this file, readable and with the same bytes."""
    if file not in release.files or file not in source.files:
        return False
    try:
        return release.content(file) == source.content(file)
    except BrokenCheckpointError:
        return False


def compare_vocabularies(release: SideDocuments, source: SideDocuments, folder: str) -> Iterator[Finding]:
    """Compares the best file of each side, and each file that both have, since some loader reads each of them."""
    files = vocabulary_files(release, folder)
    source_files = vocabulary_files(source, folder)
    pairs = [(file, file) for file in files if file in source_files]
    if files[0] != source_files[0]:
        pairs.insert(0, (files[0], source_files[0]))
    for file, source_file in pairs:
        if file == source_file and is_same_file(release, source, file):
            continue
        if release.get(file) is None or source.get(source_file) is None:
            continue
        if problem := _difference(_Vocabulary(release, file), _Vocabulary(source, source_file)):
            yield differing_file(file, problem)
    yield from _compare_merges_files(release, source, folder)


def _compare_merges_files(release: SideDocuments, source: SideDocuments, folder: str) -> Iterator[Finding]:
    file = folder + MERGES
    if file not in source.files:
        return
    if file not in release.files and folder + FAST_TOKENIZER not in release.files:
        yield lost_file(file)
    elif release.get(file) and _merges_in(release.get(file)) != _merges_in(source.get(file)):
        yield differing_file(file, _OTHER_MERGES)


def _merges_in(text: str | None) -> list[str]:
    """Returns the merges that the text of a `merges.txt` lists."""
    if text is None:
        return []
    return [line for line in text.split("\n") if line and not line.startswith("#version")]


@dataclass(frozen=True)
class _Vocabulary:
    """One file that holds a vocabulary, and that parses."""

    documents: SideDocuments
    file: str

    @property
    def parsed(self) -> Any:
        return self.documents.parsed(self.file)

    @property
    def is_fast_tokenizer(self) -> bool:
        return self.file.endswith(FAST_TOKENIZER)

    @property
    def is_sentencepiece(self) -> bool:
        return isinstance(self.parsed, list)

    def token_ids(self) -> dict[str, int] | None:
        """Returns each token's id, or None for a format that we cannot read."""
        parsed = self.parsed
        try:
            if self.is_fast_tokenizer:
                return self._fast_token_ids()
            if isinstance(parsed, dict):
                return parsed if all(type(token_id) is int for token_id in parsed.values()) else None
            tokens = parsed.removesuffix("\n").split("\n") if isinstance(parsed, str) else parsed
            if isinstance(tokens, list):
                return {token: token_id for token_id, token in enumerate(tokens)}
            return None
        except (LookupError, TypeError, ValueError, AttributeError):
            return None

    def _fast_token_ids(self) -> dict[str, int]:
        """Returns the ids of the model's tokens, of those that the tokenizer's config adds, and of the file's own."""
        vocabulary = self.parsed["model"]["vocab"]
        if isinstance(vocabulary, dict):
            token_ids = dict(vocabulary)
        else:  # a Unigram model lists each token with its score
            token_ids = {entry[0]: token_id for token_id, entry in enumerate(vocabulary)}
        config = self.documents.settings(folder_of(self.file) + TOKENIZER_CONFIG)
        for token_id, token in (config.get("added_tokens_decoder") or {}).items():
            token_ids[token["content"]] = int(token_id)
        for token in self.parsed.get("added_tokens") or ():
            token_ids[token["content"]] = token["id"]
        return token_ids

    def merges(self) -> list[str]:
        """Returns the BPE merges that go with this vocabulary, each as two tokens with a space between."""
        if self.is_fast_tokenizer:
            merges = self.parsed["model"].get("merges") or ()
            return [merge if isinstance(merge, str) else " ".join(map(str, merge)) for merge in merges]
        if self.file.endswith((MERGES, "vocab.json")):
            return _merges_in(self.documents.get(folder_of(self.file) + MERGES))
        return []


def _difference(vocabulary: _Vocabulary, original: _Vocabulary) -> str | None:
    """Returns the first way in which two files that are not copies differ in meaning, or None if they do not."""
    token_ids = vocabulary.token_ids()
    source_ids = original.token_ids()
    is_same_format = posixpath.basename(vocabulary.file) == posixpath.basename(original.file)
    if token_ids is None or source_ids is None:
        return "it is not the source's" if is_same_format and vocabulary.parsed != original.parsed else None
    if not is_same_format and (vocabulary.is_sentencepiece or original.is_sentencepiece):
        # transformers renumbers some SentencePiece models, and renames their special pieces.
        absent = [token for token in source_ids.keys() - token_ids.keys() if not token.startswith("<")]
        return f"it lacks the source's token {shown(min(absent))}" if absent else None
    if problem := _renumbered_token(token_ids, source_ids, may_have_more=not is_same_format):
        return problem
    are_fast_tokenizers = is_same_format and vocabulary.is_fast_tokenizer
    merges = vocabulary.merges()
    source_merges = original.merges()
    if merges != source_merges and (are_fast_tokenizers or (merges and source_merges)):
        return _OTHER_MERGES
    if is_same_format and vocabulary.is_sentencepiece:  # saving copies such a model byte for byte
        return "its scores or its settings are not the source's"
    if are_fast_tokenizers:
        return behaviour_difference(vocabulary.parsed, original.parsed)
    return None


def _renumbered_token(token_ids: dict[str, int], source_ids: dict[str, int], may_have_more: bool) -> str | None:
    """Names the first token whose id is not the source's. `may_have_more` passes the tokens that the source lacks."""
    if token_ids == source_ids:
        return None
    tokens = source_ids if may_have_more else source_ids | token_ids
    for token in tokens:
        token_id = token_ids.get(token)
        source_id = source_ids.get(token)
        if token_id != source_id:
            return f"the token {shown(token)} is {_shown_id(token_id)}, and in the source {_shown_id(source_id)}"
    return None


def _shown_id(token_id: int | None) -> str:
    return "absent" if token_id is None else str(token_id)
