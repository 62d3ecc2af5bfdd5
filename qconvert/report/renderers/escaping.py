"""Making any text, such as a name from a checkpoint, stay text in HTML and in Markdown."""

import html
import re

from qconvert.report.wording import printable

# Markup, maths, and the starts of what a site would turn into a link or a mention.
_ACTIVE_IN_MARKDOWN = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape_html(text: str) -> str:
    """Returns the text as it may stand in an element or in a quoted attribute."""
    return html.escape(printable(text))


def escape_markdown(text: str) -> str:
    """Returns the text with a character reference for each character that Markdown or a site would act on."""
    escaped = html.escape(printable(text), quote=False)
    return _ACTIVE_IN_MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", escaped)
