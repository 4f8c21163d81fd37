"""The interface of the `search` environment's backends: a local corpus or the web."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

# This is not the event loop's default executor, where slow DNS lookups could block the trainer.
_EXECUTOR = ThreadPoolExecutor(32, "pluton-search")
_PAGE_SEPARATORS = tuple(map(re.compile, (r"\n\n", r"\n", r"[.!?] |[\u3002\uff01\uff1f]", " ")))


class PageUnavailableError(Exception):
    """A page cannot be opened. The model receives the message, and the episode continues."""


@dataclass(frozen=True)
class SearchHit:
    key: int | str  # a page index in the corpus, or a URL
    title: str
    snippet: str
    page: int = 1

    @property
    def url(self) -> str:
        return self.key if isinstance(self.key, str) else ""


class SearchBackend(Protocol):
    async def search(self, query: str, count: int) -> list[SearchHit]: ...

    async def get_pages(self, hit: SearchHit) -> list[str]:
        """Returns at least one page, or raises PageUnavailableError."""


async def run_in_search_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_EXECUTOR, function, *arguments)


def split_pages(text: str, length: int) -> list[str]:
    """Splits `text` into pages. Each ends at the strongest separator in its second half."""
    pages, start, text = [], 0, text.strip()
    while len(text) - start > length:
        limit = start + length
        break_offsets = (
            [m.end() for m in b.finditer(text, start + length // 2, limit)]
            for b in _PAGE_SEPARATORS
        )
        end = next(filter(None, break_offsets), [limit])[-1]
        pages.append(text[start:end].strip())
        start = end
    return [*filter(None, pages), text[start:].strip()]
