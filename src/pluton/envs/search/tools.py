"""The `search` and `open` tools, and the results that one episode has seen."""

from itertools import count

from pluton.core.messages import Message, ToolCall
from pluton.data.io.records import is_valid_unicode
from pluton.envs.sandboxed_episode import Tool, dispatch_tool_calls
from pluton.envs.search.backend import PageUnavailableError, SearchBackend, SearchHit

_MAX_QUERY_CHARACTERS, _MAX_TITLE_CHARACTERS = 400, 200  # characters
_MAX_CALLS_PER_TURN = 8  # so that a model cannot avoid a score by timing out on unavailable pages
_TOOLS = (
    Tool("search", "Finds documents.", {"query": ("string", "A few keywords.")}),
    Tool(
        "open",
        "Reads a search result.",
        {"result": ("integer", "Its number."), "page": ("integer", "Of a long document.")},
        optional=("page",),
    ),
)
TOOLS = tuple(tool.as_openai() for tool in _TOOLS)


class SearchSession:
    def __init__(self, backend: SearchBackend, result_count: int, snippet_length: int) -> None:
        self._backend, self._result_count, self._snippet_length = (
            backend,
            result_count,
            snippet_length,
        )
        self._result_numbers: dict[
            int | str, int
        ] = {}  # a result's number is stable within an episode
        self._hits: dict[int, SearchHit] = {}

    async def run_tool_calls(self, reply: Message) -> tuple[Message, ...]:
        """Returns the tool responses, or an empty tuple if `reply` attempts no tool call."""
        if not reply.tool_calls:
            is_malformed = "<tool_call>" in reply.content
            return (
                Message("user", "That tool call cannot be read. Write it again."),
            ) * is_malformed
        call_counter = count(1)

        async def run_tool_call(call: ToolCall) -> str:
            if next(call_counter) > _MAX_CALLS_PER_TURN:
                return f"Error: make at most {_MAX_CALLS_PER_TURN} calls at a time."
            return await (self._search if call.name == "search" else self._open_result)(
                **call.arguments
            )

        return await dispatch_tool_calls(reply, _TOOLS, run_tool_call)

    async def _search(self, query: str) -> str:
        if not 0 < len(query.strip()) <= _MAX_QUERY_CHARACTERS:
            return (
                "Error: `query` needs a few keywords, in at most "
                f"{_MAX_QUERY_CHARACTERS} characters."
            )
        if not is_valid_unicode(query):
            return "Error: `query` contains a lone surrogate."
        hits = await self._backend.search(query.strip(), self._result_count)
        for hit in hits:
            self._hits[self._result_numbers.setdefault(hit.key, len(self._result_numbers) + 1)] = (
                hit
            )
        return "\n\n".join(map(self._format_hit, hits)) or "No results. Try other keywords."

    def _format_hit(self, hit: SearchHit) -> str:
        snippet = " ".join(hit.snippet.split())
        if len(snippet) > self._snippet_length:
            snippet = snippet[: self._snippet_length] + "..." if self._snippet_length else ""
        return "\n".join(filter(None, (self._format_heading(hit), hit.url, snippet)))

    def _format_heading(self, hit: SearchHit) -> str:
        return f"[{self._result_numbers[hit.key]}] {hit.title[:_MAX_TITLE_CHARACTERS]}".strip()

    async def _open_result(self, result: int, page: int | None = None) -> str:
        if not (hit := self._hits.get(result)):
            valid_range = f"from 1 to {len(self._hits)}" if self._hits else "so search first"
            return f"Error: `result` must be the number of a search result, {valid_range}."
        try:
            pages = await self._backend.get_pages(hit)
        except PageUnavailableError as error:
            return f"This result cannot be opened: {error}. Try another."
        if not 1 <= (page := hit.page if page is None else page) <= len(pages):
            return f"Error: `page` must be a number from 1 to {len(pages)}."
        page_label = f" (page {page} of {len(pages)})" if len(pages) > 1 else ""
        return f"{self._format_heading(hit)}{page_label}\n{pages[page - 1]}"
