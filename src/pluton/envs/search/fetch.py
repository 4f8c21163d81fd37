"""Fetches an untrusted URL, with time and size limits, and only from public addresses."""

import asyncio
import socket
import ssl
import zlib
from contextlib import aclosing
from dataclasses import dataclass
from email.message import Message as Headers
from functools import cache
from ipaddress import IPv4Address, ip_address, ip_network

import httpx2

from pluton.envs.search.backend import PageUnavailableError, run_in_search_thread

_TIMEOUT_SECONDS = 20  # for one page, including its redirects
_CONNECT_TIMEOUT_SECONDS = 5  # for each of a host's addresses
_MAX_REDIRECTS = 5
_MAX_BODY_BYTES = 2**21  # before and after decompression; a longer body is truncated
_HEADERS = {"User-Agent": "Pluton", "Accept-Encoding": "gzip"}
_GLOBAL_UNICAST = ip_network("2000::/3")  # excludes IPv4-mapped, IPv4-compatible and NAT64
# Tunnels and other special blocks that some versions of Python call global, and Azure's host.
_BLOCKED_NETWORKS = tuple(
    map(
        ip_network,
        (
            *("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32"),
            *("2001::/23", "2002::/16", "3fff::/20"),
        ),
    )
)
_ISATAP = (0x00005EFE, 0x02005EFE)  # precedes the IPv4 address that an ISATAP address embeds


@dataclass(frozen=True)
class FetchedPage:
    body: bytes
    content_type: str  # such as text/html
    charset: str | None


def is_public_address(address: str) -> bool:
    """Returns whether `address` is globally routable. IPv6 forms of IPv4 addresses are rejected."""
    ip = ip_address(address)
    if not ip.is_global or ip.is_multicast or any(ip in network for network in _BLOCKED_NETWORKS):
        return False
    if isinstance(ip, IPv4Address):
        return True
    return ip in _GLOBAL_UNICAST and (int(ip) >> 32) % 2**32 not in _ISATAP


_load_ssl_context = cache(httpx2.create_ssl_context)


async def get_ssl_context() -> ssl.SSLContext:
    return await run_in_search_thread(_load_ssl_context)  # reading the certificates is slow


async def fetch_page(page_url: str, allow_private: bool) -> FetchedPage:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            url = httpx2.URL(page_url)
            for _ in range(_MAX_REDIRECTS + 1):
                # Unlike a client, a transport uses no proxy, cookies or credentials.
                async with (
                    httpx2.AsyncHTTPTransport(verify=await get_ssl_context()) as transport,
                    aclosing(await _send_request(transport, url, allow_private)) as response,
                ):
                    if not response.has_redirect_location:
                        return await _read_page(response)
                    url = url.join(response.headers["Location"])
    except TimeoutError:
        raise PageUnavailableError(f"it took over {_TIMEOUT_SECONDS} seconds") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, zlib.error) as error:
        raise PageUnavailableError(f"the request failed ({type(error).__name__})") from None
    raise PageUnavailableError("it redirects too often")


async def _send_request(
    transport: httpx2.AsyncHTTPTransport, url: httpx2.URL, allow_private: bool
) -> httpx2.Response:
    """Connects to the validated address itself, since a second lookup allows DNS rebinding."""
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 2**16:
        raise PageUnavailableError("it is no http or https link")
    host = url.raw_host.decode()
    address_infos = await run_in_search_thread(
        socket.getaddrinfo, host, None, 0, socket.SOCK_STREAM
    )
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in address_infos))
    if not allow_private and not all(map(is_public_address, addresses)):
        raise PageUnavailableError("it leads to a private address")
    for address in addresses:
        request = httpx2.Request(
            "GET",
            url.copy_with(host=address, userinfo=b""),
            headers=_HEADERS | {"Host": url.netloc.decode()},
            extensions={"sni_hostname": host, "timeout": {"connect": _CONNECT_TIMEOUT_SECONDS}},
        )
        try:
            return await transport.handle_async_request(request)
        except httpx2.ConnectError, httpx2.ConnectTimeout:
            continue
    raise PageUnavailableError("its server cannot be reached, or has a bad certificate")


async def _read_page(response: httpx2.Response) -> FetchedPage:
    if not response.is_success:
        raise PageUnavailableError(f"its server answered with status {response.status_code}")
    headers = Headers()
    headers["Content-Type"] = response.headers.get("Content-Type", "text/html")
    content_type = headers.get_content_type()
    if not content_type.startswith("text/") and not content_type.endswith(("json", "xml")):
        raise PageUnavailableError(f"it is {content_type[:40]}, not text")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) >= _MAX_BODY_BYTES:
            break
    content_encoding = response.headers.get("Content-Encoding", "").lower()
    if content_encoding in ("gzip", "x-gzip", "deflate"):
        # Adding 32 makes zlib accept both gzip and zlib headers.
        body[:] = zlib.decompressobj(zlib.MAX_WBITS + 32).decompress(body, _MAX_BODY_BYTES)
    elif content_encoding in ("br", "zstd") or "," in content_encoding:
        raise PageUnavailableError("it is compressed in a way that was not asked for")
    return FetchedPage(bytes(body[:_MAX_BODY_BYTES]), content_type, headers.get_content_charset())
