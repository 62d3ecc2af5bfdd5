"""A folder's chat templates. Each version of transformers saves them in other files."""

import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

from qconvert.checkpoint.contents import folder_of
from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks.files.differences import differing_file, lost_file
from qconvert.checks.files.tokenizer_settings import TOKENIZER_CONFIG
from qconvert.checks.files.vocabulary import vocabulary_files
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode

_LONGEST_ERROR = 200  # characters of Jinja's message


class _Template(NamedTuple):
    file: str
    text: str


def audit_chat_templates(release: SideDocuments, folder: str) -> Iterator[Finding]:
    """Yields a finding for each template that Jinja cannot parse."""
    for template in _templates_in(release, folder).values():
        if error := _syntax_error(template.text):
            problem = f"its chat template does not parse ({error})"
            mend = "Restore it from the model's source"
            yield Finding(FindingCode.BROKEN_FILE, template.file, problem, "Every chat request fails", mend)


def compare_chat_templates(release: SideDocuments, source: SideDocuments, folder: str) -> Iterator[Finding]:
    """Yields a finding for each template that is lost, changed or added, in whichever file it is kept."""
    templates = _templates_in(release, folder)
    originals = _templates_in(source, folder)
    for name, original in originals.items():
        if name in templates:
            # Jinja drops a last newline.
            if templates[name].text.removesuffix("\n") != original.text.removesuffix("\n"):
                yield differing_file(templates[name].file, "its chat template is not the source's")
        elif original.file in release.files:
            yield differing_file(original.file, "its chat template is missing")
        else:
            yield lost_file(original.file)
    if originals or vocabulary_files(source, folder):
        for name, template in templates.items():
            if name not in originals:
                yield differing_file(template.file, "it has a chat template that the source lacks")


def _templates_in(documents: SideDocuments, folder: str) -> dict[str, _Template]:
    """Returns a folder's templates by their names, with plain newlines. A file of its own outranks a config."""
    templates: dict[str, _Template] = {}
    # The processor's template outranks the tokenizer's, since it is the only one that transformers 5 saves.
    for file in (folder + TOKENIZER_CONFIG, folder + "chat_template.json"):
        for name, text in _named_texts(documents.settings(file).get("chat_template")).items():
            templates[name] = _Template(file, text.replace("\r\n", "\n"))
    for file in documents.known:
        if not file.endswith(".jinja") or not documents.get(file):
            continue
        template = _Template(file, documents.parsed(file).replace("\r\n", "\n"))
        if file == folder + "chat_template.jinja":
            templates["default"] = template
        elif folder_of(file) == folder + "additional_chat_templates/":
            templates[posixpath.basename(file).removesuffix(".jinja")] = template
    return templates


def _named_texts(entry: Any) -> dict[str, str]:
    """Reads a config's `chat_template`, which is one text, a map from names to texts, or a list of named texts."""
    if isinstance(entry, list):
        texts = {str(item.get("name")): item.get("template") for item in entry if isinstance(item, dict)}
    elif isinstance(entry, dict):
        texts = entry
    else:
        texts = {"default": entry}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _syntax_error(template: str) -> str | None:
    """Returns why Jinja cannot parse a template, or None if it can. The template is never rendered."""
    from jinja2 import Environment, TemplateSyntaxError, ext, nodes, parser

    class GenerationTag(ext.Extension):
        """The one tag that transformers adds."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    try:
        Environment(extensions=[GenerationTag, ext.loopcontrols, ext.do]).parse(template)
    except (TemplateSyntaxError, RecursionError) as error:
        return str(error).rstrip(".")[:_LONGEST_ERROR]
    return None
