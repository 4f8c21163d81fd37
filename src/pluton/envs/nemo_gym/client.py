"""Implements the HTTP client for a NeMo-Gym resource server."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

import httpx2

from pluton.core.errors import GraderFault, UserError
from pluton.core.messages import ToolCall
from pluton.rewards.failures import ReplyError

_RESERVED_ROUTES = ("verify", "seed_session", "close_session", "aggregate_metrics", "mcp")
_PATH_SEGMENT = re.compile(r"\w[\w.-]*")
_NO_ROUTE = re.compile(r'\{"detail": ?"(?:Not Found|Method Not Allowed)"\}')
# A tool that raises also returns 500, but bad arguments cause that, so the model is shown it.
_SERVER_ERROR_PREFIXES = ('"Hit an exception in ', '"Request was cancelled')
_CONNECT_TIMEOUT_SECONDS = 10
_CONNECTION_RETRIES = 2  # connecting only: a request that was sent may have changed the session
_MAX_QUOTED_CHARACTERS = 500  # of a response body


def _format_http_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class ResourceServer:
    def __init__(self, url: str, seconds: float, concurrency: int) -> None:
        self.url, self._seconds, self.semaphore = url, seconds, asyncio.Semaphore(concurrency)
        self._tls = httpx2.create_ssl_context()  # slow to create
        self._check_connection()

    def _check_connection(self) -> None:
        transport = httpx2.HTTPTransport(verify=self._tls)
        try:
            with httpx2.Client(transport=transport, timeout=_CONNECT_TIMEOUT_SECONDS) as client:
                status = client.get(f"{self.url}/verify").status_code
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise UserError(
                f"no NeMo-Gym server answers at {self.url} "
                f"({_format_http_error(error)}). Start the "
                "resource server, or correct `url`."
            ) from None
        if status != httpx2.codes.METHOD_NOT_ALLOWED:  # the route accepts only POST
            raise UserError(
                f"{self.url} is not a NeMo-Gym resource server: /verify answered {status}. `url` "
                "should name the resource server itself, not the head, agent or model server."
            )

    def create_session(self) -> "ResourceSession":
        transport = httpx2.AsyncHTTPTransport(
            verify=self._tls,
            retries=_CONNECTION_RETRIES,
            # The server would close an idle connection while the model is generating.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )
        timeout = httpx2.Timeout(self._seconds, connect=_CONNECT_TIMEOUT_SECONDS)
        return ResourceSession(self, httpx2.AsyncClient(transport=transport, timeout=timeout))


class ResourceSession:
    """Belongs to one episode. It has its own client, because a cookie identifies the session."""

    def __init__(self, server: ResourceServer, client: httpx2.AsyncClient) -> None:
        self._server, self._client = server, client

    async def _post(self, route: str, body: Any) -> httpx2.Response:
        url, headers = f"{self._server.url}/{route}", {"Content-Type": "application/json"}
        content = json.dumps(body, default=str)  # Parquet has dates
        try:
            async with self._server.semaphore:
                return await self._client.post(url, content=content, headers=headers)
        except httpx2.HTTPError as error:
            error_type = ReplyError if isinstance(error, httpx2.ReadTimeout) else GraderFault
            raise error_type(f"{url} did not respond ({_format_http_error(error)})") from None

    async def seed(self, row: dict[str, Any]) -> None:
        if not (response := await self._post("seed_session", row)).is_success:
            raise _create_response_error(response)

    async def call_tool(self, call: ToolCall) -> str | None:
        """Returns the tool's output for the model, or None if the server has no such tool."""
        if call.name.lower() in _RESERVED_ROUTES or not _PATH_SEGMENT.fullmatch(call.name):
            return None
        response = await self._post(call.name, call.arguments)
        text = response.text
        if _is_outage(response):
            raise _create_response_error(response)
        return None if response.is_client_error and _NO_ROUTE.fullmatch(text) else text

    async def verify(self, row: dict[str, Any]) -> Any:
        if (response := await self._post("verify", row)).is_success:
            with suppress(ValueError):
                return response.json()
        raise _create_response_error(response)

    async def close(self) -> None:
        """Closes the cookie's session with an empty body. Servers without support reject it."""
        try:
            with suppress(GraderFault):
                if self._client.cookies:
                    await self._post("close_session", {})
        finally:
            await self._client.aclose()


def _is_outage(response: httpx2.Response) -> bool:
    status = response.status_code
    is_inner_failure = status == 500 and response.text.startswith(_SERVER_ERROR_PREFIXES)
    return status > 500 or status == 429 or is_inner_failure


def _create_response_error(response: httpx2.Response) -> GraderFault:
    text = response.text
    with suppress(ValueError, LookupError, TypeError):  # FastAPI's validation errors quote the row
        text = "; ".join(
            f"{'.'.join(map(str, error['loc'][1:]))}: {error['msg']}"
            for error in response.json()["detail"]
        )
    quoted = " ".join(text[:_MAX_QUOTED_CHARACTERS].split())
    error_type = GraderFault if _is_outage(response) else ReplyError
    return error_type(f"{response.url} answered {response.status_code}: {quoted}")
