"""A folder's tokenizer and chat templates. Each version of transformers saves them in other files and other words."""

import posixpath
from collections.abc import Iterator

from qconvert.checkpoint.contents import folder_of
from qconvert.checkpoint.loader_documents import VOCABULARY, SideDocuments
from qconvert.checks.files.config_changes import shown
from qconvert.checks.files.tokenizer_settings import (
    ADDED_TOKENS,
    CONFIG,
    FAST,
    SPECIAL_TOKENS,
    TokenizerSetup,
    other_added_token,
    other_settings,
)
from qconvert.checks.files.tokenizer_steps import other_behaviour, other_limits
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode

MERGES = "merges.txt"
WITHOUT_VOCABULARY = ("ByT5", "Canine", "Perceiver", "Dia")  # these read bytes or characters


def lost(file: str) -> Finding:
    problem = "it is in the source but not in the checkpoint"
    return Finding(
        FindingCode.MISSING_FILE, file, problem, "Loaders fail, or fall back on a default", "Copy it from the source"
    )


def differs(file: str, problem: str) -> Finding:
    effect, mend = (
        "The model is given other inputs, or run otherwise",
        "Copy the source's, or waive it if it is intended",
    )
    return Finding(FindingCode.SIDE_FILE_DIFFERS, file, problem, effect, mend)


def vocabularies(side: SideDocuments, folder: str) -> list[str]:
    """The files that may hold one, the best first."""
    files = (file for file in side.known if folder_of(file) == folder)
    return sorted((f for f in files if VOCABULARY.fullmatch(posixpath.basename(f))), key=(folder + FAST).__ne__)


def audit_tokenizer(own: SideDocuments, folder: str) -> Iterator[Finding]:
    config = own.settings(folder + CONFIG)
    kind = config.get("tokenizer_class")
    needs_one = kind and not str(kind).startswith(WITHOUT_VOCABULARY) and "auto_map" not in config
    if (needs_one or folder + MERGES in own.files) and not vocabularies(own, folder):
        problem, effect = "the tokenizer's vocabulary is missing", "The tokenizer fails to load, or knows no words"
        yield Finding(FindingCode.MISSING_FILE, folder + FAST, problem, effect, "Restore it from the model's source")
    for file, template in _templates(own, folder).values():
        if fault := _template_fault(template):
            problem = f"its chat template does not parse ({fault})"
            yield Finding(
                FindingCode.BROKEN_FILE, file, problem, "Every chat request fails", "Restore it from the model's source"
            )


def compare_tokenizers(own: SideDocuments, theirs: SideDocuments, folder: str) -> Iterator[Finding]:
    ours, source = _templates(own, folder), _templates(theirs, folder)
    for name, (file, template) in source.items():
        if name not in ours:
            yield differs(file, "its chat template is missing") if file in own.files else lost(file)
        elif ours[name][1].removesuffix("\n") != template.removesuffix("\n"):  # Jinja drops a last newline
            yield differs(ours[name][0], "its chat template is not the source's")
    for name in ours.keys() - source.keys() if source or vocabularies(theirs, folder) else ():
        yield differs(ours[name][0], "it has a chat template that the source lacks")
    wanted = vocabularies(theirs, folder)
    if wanted and _is_copy(own, theirs, folder):  # as in a conversion, which then need not parse the source's
        return
    if wanted:
        yield from _compare_vocabularies(own, theirs, folder) if vocabularies(own, folder) else [lost(wanted[0])]
    if folder + CONFIG in theirs.files and folder + CONFIG not in own.files:
        yield lost(folder + CONFIG)
    elif wanted and vocabularies(own, folder):
        yield from _compare_setups(own, theirs, folder)


def _is_copy(own: SideDocuments, theirs: SideDocuments, folder: str) -> bool:
    files = {*vocabularies(own, folder), *vocabularies(theirs, folder)}
    files |= {folder + name for name in (CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, MERGES)} & (own.files | theirs.files)
    return all(_is_same_file(own, theirs, file) for file in files)


def _is_same_file(own: SideDocuments, theirs: SideDocuments, file: str) -> bool:
    try:
        return file in own.files and file in theirs.files and own.content(file) == theirs.content(file)
    except BrokenCheckpointError:
        return False


def _compare_setups(own: SideDocuments, theirs: SideDocuments, folder: str) -> Iterator[Finding]:
    named = [side.settings(folder + CONFIG).get("tokenizer_class") for side in (own, theirs)]
    ours, source = (TokenizerSetup(side, folder, str(named[0] or named[1] or "")) for side in (own, theirs))
    if ours.fast:
        for problem in other_limits(ours.fast, source.fast):
            yield differs(folder + FAST, problem)
    if token := other_added_token(ours, source):
        is_in_fast_file = ours.fast and ours.added_in_fast_file != source.added_in_fast_file
        yield differs(folder + (FAST if is_in_fast_file else CONFIG), token)
    for problem in other_settings(ours, source):
        yield differs(folder + CONFIG, problem)


def _templates(side: SideDocuments, folder: str) -> dict[str, tuple[str, str]]:
    """Each one's file and text, by its name. A file of its own outranks a config."""
    found: dict[str, tuple[str, str]] = {}
    for file in (folder + "chat_template.json", folder + CONFIG):
        held = side.settings(file).get("chat_template")
        if isinstance(held, list):
            held = {str(each.get("name")): each.get("template") for each in held if isinstance(each, dict)}
        named = held if isinstance(held, dict) else {"default": held}
        # The processor has its own, which is the only one that transformers 5 saves.
        found = {name: (file, text) for name, text in named.items() if isinstance(text, str)} | found
    for file in (file for file in side.known if file.endswith(".jinja") and side.get(file)):
        if file == folder + "chat_template.jinja":
            found["default"] = file, side.parsed(file)
        elif folder_of(file) == folder + "additional_chat_templates/":
            found[posixpath.basename(file).removesuffix(".jinja")] = file, side.parsed(file)
    return {name: (file, text.replace("\r\n", "\n")) for name, (file, text) in found.items()}


def _template_fault(template: str) -> str | None:
    from jinja2 import Environment, TemplateSyntaxError, ext, nodes, parser

    class Generation(ext.Extension):
        """The one tag that transformers adds."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    try:
        Environment(extensions=[Generation, ext.loopcontrols, ext.do]).parse(template)
    except (TemplateSyntaxError, RecursionError) as error:
        return str(error).rstrip(".")[:200]
    return None


def _compare_vocabularies(own: SideDocuments, theirs: SideDocuments, folder: str) -> Iterator[Finding]:
    """Each file that both have, since some loader reads each of them. If there is none, the best of each side."""
    ours, source = vocabularies(own, folder), vocabularies(theirs, folder)
    shared = [(file, file) for file in ours if file in source]
    for mine, other in shared if ours[0] == source[0] else [(ours[0], source[0]), *shared]:
        is_copy = mine == other and _is_same_file(own, theirs, mine)
        if not is_copy and own.get(mine) is not None and theirs.get(other) is not None:
            yield from (differs(mine, each) for each in [_difference(own, mine, theirs, other)] if each)
    merges = folder + MERGES
    if merges in theirs.files and merges not in own.files and folder + FAST not in own.files:
        yield lost(merges)
    elif merges in theirs.files and own.get(merges) and _merges(own, merges) != _merges(theirs, merges):
        yield differs(merges, "its merges are not the source's")


def _difference(own: SideDocuments, mine: str, theirs: SideDocuments, other: str) -> str | None:
    ours, source = _tokens(own, mine), _tokens(theirs, other)
    is_alike = posixpath.basename(mine) == posixpath.basename(other)
    if ours is None or source is None:
        return "it is not the source's" if is_alike and own.get(mine) != theirs.get(other) else None
    if not is_alike and any(isinstance(side.get(file), list) for side, file in ((own, mine), (theirs, other))):
        # transformers renumbers some SentencePiece models, and renames their special pieces.
        absent = [token for token in source.keys() - ours.keys() if not token.startswith("<")]
        return f"it lacks the source's token {shown(min(absent))}" if absent else None
    for token in () if ours == source else source | ours if is_alike else source:
        if ours.get(token) != source.get(token):
            numbers = ("absent" if each.get(token) is None else each[token] for each in (ours, source))
            return "the token {} is {}, and in the source {}".format(shown(token), *numbers)
    pair = _merges(own, mine), _merges(theirs, other)
    if pair[0] != pair[1] and (all(pair) or (is_alike and mine.endswith(FAST))):
        return "its merges are not the source's"
    if is_alike and isinstance(own.get(mine), list):  # saving copies a SentencePiece model byte for byte
        return "its scores or its settings are not the source's"
    return other_behaviour(own.parsed(mine), theirs.parsed(other)) if is_alike and mine.endswith(FAST) else None


def _tokens(side: SideDocuments, file: str) -> dict[str, int] | None:
    """Each token's number, or None for a format that we cannot read."""
    held = side.parsed(file)
    try:
        if file.endswith(FAST):
            vocabulary, added = held["model"]["vocab"], held.get("added_tokens") or ()
            plain = vocabulary if isinstance(vocabulary, dict) else {each[0]: n for n, each in enumerate(vocabulary)}
            listed = side.settings(folder_of(file) + CONFIG).get("added_tokens_decoder") or {}
            more = {each["content"]: int(number) for number, each in listed.items()}
            return plain | more | {each["content"]: each["id"] for each in added}
        if isinstance(held, dict):
            return held if all(type(number) is int for number in held.values()) else None
        pieces = held.removesuffix("\n").split("\n") if isinstance(held, str) else held
        return {piece: number for number, piece in enumerate(pieces)} if isinstance(pieces, list) else None
    except (LookupError, TypeError, ValueError, AttributeError):
        return None


def _merges(side: SideDocuments, file: str) -> list[str]:
    if file.endswith(FAST):
        merges = side.parsed(file)["model"].get("merges") or ()
        return [each if isinstance(each, str) else " ".join(map(str, each)) for each in merges]
    text = side.get(folder_of(file) + MERGES) if file.endswith((MERGES, "vocab.json")) else None
    return [line for line in (text or "").split("\n") if line and not line.startswith("#version")]
