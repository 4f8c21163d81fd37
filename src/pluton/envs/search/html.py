"""Turns a fetched page into text."""

import codecs
import re
from collections import Counter
from contextlib import suppress

from lxml import etree

from pluton.envs.search.fetch import FetchedPage

_CHUNK_BYTES = 4096  # bytes
_MAX_DEPTH = 1000  # open tags, beyond which the page is truncated
_HIDDEN_TAGS = ("script", "style", "template", "svg", "nav", "title")
_BLOCK_TAGS = frozenset(
    """address article aside blockquote br caption dd div dt figcaption footer h1 h2 h3 h4 h5 h6
    header hr li main ol option p pre section table tr ul""".split()  # noqa: SIM905
)
_SEPARATOR_BY_TAG = dict.fromkeys(_BLOCK_TAGS, "\n") | {"td": " ", "th": " "}
_META_CHARSET = re.compile(rb"""<meta\b[^<>]{0,200}charset=["']?([\w-]+)""", re.IGNORECASE)


def extract_page_text(page: FetchedPage) -> str:
    charset_match = _META_CHARSET.search(page.body[:4096])
    text = page.body.decode("utf-8-sig", "replace")
    if charset := page.charset or (charset_match and charset_match[1].decode()):
        with suppress(LookupError, ValueError):
            if codecs.lookup(charset).name != "punycode":  # no page uses it, and it is quadratic
                text = page.body.decode(charset, "replace")
    encoded = text.encode(errors="replace")
    return _extract_visible_text(encoded) if "html" in page.content_type else encoded.decode()


def _extract_visible_text(html: bytes) -> str:
    """Extracts visible text without building a tree, which is quadratic for some pages."""
    collector = _TextCollector()
    parser = etree.HTMLParser(encoding="utf-8", target=collector)
    for start in range(0, len(html), _CHUNK_BYTES):
        parser.feed(html[start : start + _CHUNK_BYTES])
        if collector.open_tag_counts.total() > _MAX_DEPTH:
            break
    with suppress(etree.XMLSyntaxError):  # raised for an empty page
        parser.close()
    return collector.close()


class _TextCollector:
    """An lxml parser target that collects visible text."""

    def __init__(self) -> None:
        self.open_tag_counts: Counter[str] = Counter()
        self._parts: list[str] = []

    def start(self, tag: str, attributes: object) -> None:
        self._handle_tag(tag, 1)

    def end(self, tag: str) -> None:
        self._handle_tag(tag, -1)

    def _handle_tag(self, tag: str, depth: int) -> None:
        self.open_tag_counts[
            "unseen" if tag in _HIDDEN_TAGS else "pre" if tag == "pre" else "other"
        ] += depth
        self._parts.append(_SEPARATOR_BY_TAG.get(tag, ""))

    def data(self, text: str) -> None:
        if not self.open_tag_counts["unseen"]:
            self._parts.append(text if self.open_tag_counts["pre"] else text.replace("\n", " "))

    def close(self) -> str:
        lines = (" ".join(line.split()) for line in "".join(self._parts).split("\n"))
        return "\n".join(filter(None, lines))
