"""BM25 over the pages of a corpus."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

import bm25s
import msgspec
import numpy as np

from pluton.core.checksums import ensure_cache_entry
from pluton.core.errors import UserError
from pluton.core.files import compute_fingerprint, get_cache_directory
from pluton.envs.search.backend import SearchHit, run_in_search_thread, split_pages
from pluton.envs.search.documents import Document

_TERMS_VERSION = 1  # the version of `tokenize_terms`, on which cached indexes depend
_MIN_CACHED_CHARACTERS = 2**20  # a smaller corpus is indexed in under a second
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul, where a space need not end a word.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U0003ffff"
)
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_WORD = re.compile(r"[\w\u0900-\u0963\u0966-\u0dff]+")  # `\w` excludes Indic vowel signs
_SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[\n\u3002])")


def tokenize_terms(text: str) -> list[str]:
    """Returns case- and accent-folded words, or character unigrams and bigrams if unspaced."""
    text = text.casefold().replace("_", " ")
    if not text.isascii():
        text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
        text = _UNSPACED_RUN.sub(
            _expand_character_ngrams, unicodedata.normalize("NFC", text).casefold()
        )
    return _WORD.findall(text)


def _expand_character_ngrams(run: re.Match[str]) -> str:
    letters = [f"_{ord(letter):x}" for letter in run[0]]  # `\w` excludes some of them
    return " ".join(["", *letters, *map("".join, pairwise(letters)), ""])


class Bm25Backend:
    def __init__(self, documents: Iterable[Document], page_length: int) -> None:
        distinct = dict.fromkeys((" ".join(title.split()), text) for title, text in documents)
        self._documents = [(title, split_pages(text, page_length)) for title, text in distinct]
        self._page_locations = [
            (index, page)
            for index, (_, pages) in enumerate(self._documents)
            for page in range(len(pages))
        ]
        is_large = sum(len(text) for _, text in distinct) > _MIN_CACHED_CHARACTERS
        self._index = self._load_cached_index() if is_large else self._build_index()

    def _build_index(self) -> bm25s.BM25:
        ids: dict[str, int] = {}
        terms = [
            [ids.setdefault(term, len(ids)) for term in tokenize_terms(f"{title}\n{page}")]
            for title, pages in self._documents
            for page in pages
        ]
        if not ids:
            raise UserError("the documents to search contain no words.")
        index = bm25s.BM25()
        index.index((terms, ids), show_progress=False)
        return index

    def _load_cached_index(self) -> bm25s.BM25:
        digest = hashlib.sha256()
        for document in self._documents:
            digest.update(msgspec.json.encode(document))
        name = compute_fingerprint(digest.hexdigest(), _TERMS_VERSION, bm25s.__version__)
        directory = get_cache_directory() / "search" / name
        # An unwritable cache, or a corrupt entry that has no checksums, costs only time.
        with suppress(OSError, ValueError, EOFError):
            ensure_cache_entry(
                directory,
                lambda temporary_directory: self._build_index().save(
                    temporary_directory, show_progress=False
                ),
            )
            return bm25s.BM25.load(directory, mmap=True, show_progress=False)
        return self._build_index()

    async def search(self, query: str, count: int) -> list[SearchHit]:
        return await run_in_search_thread(self._search, query, count)

    def _search(self, query: str, count: int) -> list[SearchHit]:
        if not (terms := tokenize_terms(query)):
            return []
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(terms))
        matching = np.flatnonzero(scores > 0)
        ranked = matching[np.argsort(-scores[matching], kind="stable")]
        best_page_ids: dict[int, int] = {}
        for page_id in ranked:
            best_page_ids.setdefault(self._page_locations[page_id][0], page_id)
            if len(best_page_ids) == count:
                break
        # Each document's best page comes first, so that a long document cannot fill all results.
        selected_ids = list(dict.fromkeys([*best_page_ids.values(), *ranked[:count]]))[:count]
        return [self._build_hit(int(page_id), set(terms)) for page_id in selected_ids]

    def _build_hit(self, page_id: int, terms: set[str]) -> SearchHit:
        """Builds a hit whose snippet starts at the sentence with the most query terms."""
        index, page = self._page_locations[page_id]
        title, pages = self._documents[index]
        sentences = _SENTENCE.split(pages[page])
        overlap_counts = [
            len(terms.intersection(tokenize_terms(sentence))) for sentence in sentences
        ]
        return SearchHit(
            page_id,
            title,
            " ".join(sentences[overlap_counts.index(max(overlap_counts)) :]),
            page + 1,
        )

    async def get_pages(self, hit: SearchHit) -> list[str]:
        return self._documents[self._page_locations[int(hit.key)][0]][1]
