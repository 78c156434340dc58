"""EPUB, Word, HTML and Markdown -> the lines of plain text that they would be printed as."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from data_pipeline.errors import UserError
from data_pipeline.files import open_file
from data_pipeline.records import Corpus

HTML, MARKDOWN, PACKED = (".html", ".htm", ".xhtml"), (".md", ".markdown"), (".epub", ".docx")
HEADING = "# "  # It marks a heading among the lines.
_FRONT_MATTER = re.compile(
    r"\A---\n(?:[\w-]+:.*\n)(?:(?!---\n).*\n){0,200}---\n|(?s:\A\*\*Title:.{0,9000}?\n\*\*Identifier:[^\n]*\n)"
    r"|\A(?:\*\*[A-Z]\w+:\*\* .*\n)+(?=\n#|\n\w)"
)
_LEFT_OUT = {"fence": "block of code", "html_block": "block of HTML", "table_open": "table"}
_NOTE_MARK = re.compile(
    r"\^[^^\n]{0,6}\d[^^\n]{0,60}\^|\[\^[^\]\s]{1,20}\](?!:)|\[\\?\[?\d{1,4}\\?\]?\]\([^()\s]*#[^()\s]*\)"
)
_NOTE = re.compile(r"\[\^[^\]\s]{1,20}\]:|.*\[↑\]\(#")


def as_markdown(source: Path | str, kind: str, corpus: Corpus) -> str:
    """`source` is the file of a packed document, or the text of an HTML page."""
    from markitdown import StreamInfo, converters

    source = _as_shown(source, corpus) if isinstance(source, str) else source
    converter: Any = {".epub": converters.EpubConverter, ".docx": converters.DocxConverter}.get(kind)
    with open_file(source) if isinstance(source, Path) else io.BytesIO(source.encode()) as file:
        try:
            result = (converter or converters.HtmlConverter)().convert(
                file, StreamInfo(), escape_misc=True, sup_symbol="^"
            )
        except Exception as error:  # Each of its parsers has errors of its own.
            cause = " ".join(str(error).split())[:120] or type(error).__name__
            raise UserError(
                f"{corpus.source} is a damaged {kind} file ({cause}). Save it again, or as plain text."
            ) from error
    return str(result.markdown)


def _as_shown(page: str, corpus: Corpus) -> str:
    """The converter reads only the body, takes a table that lays the page out for data, and shows what is hidden."""
    from bs4 import BeautifulSoup, ParserRejectedMarkup

    try:
        soup = BeautifulSoup(re.sub(r"</(?:body|html)\s*>", "", page, flags=re.IGNORECASE), "html.parser")
    except ParserRejectedMarkup as error:
        raise corpus.error("as HTML", "it is damaged. Save it again, or as plain text.") from error
    for part in soup.select("nav, footer, [hidden], [style*='display:none'], [style*='display: none'], .pagenum"):
        corpus.skip("menu, footer or hidden part", f"line {part.extract().sourceline}")
    for table in (table for table in soup.find_all("table") if table.find("p")):
        for part in (table, *table.find_all(["tbody", "tr", "td", "th"])):
            part.name = "div"
    return str(soup)


def document_text(markdown: str, kind: str, corpus: Corpus) -> str:
    """A blank line follows each paragraph."""
    if (front := _FRONT_MATTER.match(markdown)) and front[0].startswith("**") == (kind == ".epub"):
        corpus.skip("line of the front matter", "line 1", front[0].count("\n"))
        markdown = markdown[front.end() :]
    markdown, marks = _NOTE_MARK.subn("", markdown)
    if marks:
        corpus.skip("mark of a footnote", "the text", marks)
    parser = MarkdownIt("commonmark", {"html": kind in MARKDOWN}).enable(["table", "strikethrough"])
    blocks = _blocks(parser.disable(["reference"]).parse(markdown), kind in MARKDOWN, corpus)
    return "\n\n".join(filter(str.strip, blocks)) + "\n"


def _blocks(tokens: Sequence[Token], keeps_wrapping: bool, corpus: Corpus) -> Iterator[str]:
    in_table, before = False, ""
    for token in tokens:
        where = f"line {token.map[0] + 1 if token.map else 1}"
        in_table = token.type == "table_open" or (in_table and token.type != "table_close")
        if token.type == "code_block" or (token.type == "fence" and not keeps_wrapping):
            yield token.content  # An indented paragraph, or a page that is all <pre>.
        elif token.type in _LEFT_OUT:
            corpus.skip(_LEFT_OUT[token.type], where)
        elif token.type == "inline" and not in_table:
            if _NOTE.match(token.content):
                corpus.skip("footnote", where)
            elif _is_only_links(token.children or ()):
                corpus.skip("link", where)
            else:
                yield HEADING * (before == "heading_open") + _plain(token, "\n" if keeps_wrapping else " ")
        before = token.type


def _is_only_links(parts: Sequence[Token]) -> bool:
    """As in a menu, or a table of contents."""
    depth, outside = 0, ""
    for part in parts:
        depth += {"link_open": 1, "link_close": -1}.get(part.type, 0)
        outside += "" if depth else part.content
    return any(part.type == "link_open" for part in parts) and not re.search(r"\w", outside)


def _plain(inline: Token, soft_break: str) -> str:
    breaks = {"softbreak": soft_break, "hardbreak": "\n"}
    kept = (
        part.content if part.type in ("text", "code_inline") else breaks.get(part.type, "")
        for part in inline.children or ()
    )
    return re.sub(r"</?u>|\^(\w{1,4})\^", lambda found: found[1] or "", "".join(kept))
