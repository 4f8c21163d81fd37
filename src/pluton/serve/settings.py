"""The server's settings."""

import ipaddress
import os
import re
from typing import Annotated

from pydantic import Field

from pluton.core.errors import UserError
from pluton.core.settings import Count, Integer, Length, Settings, Speculation

API_KEY_VARIABLE = "PLUTON_API_KEY"
_BODY_BYTES_PER_TOKEN = 32  # several times the JSON size of a token's text or id
_MIN_BODY_LIMIT_BYTES = 2**20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class ServeSettings(Settings):
    host: str = "127.0.0.1"
    port: Annotated[Integer, Field(ge=0, le=65535)] = 8000  # 0 selects a free port
    name: str | None = None
    api_key_env: str | None = None  # None means PLUTON_API_KEY, if it is set
    max_requests: Count = 256  # running and queued sequences
    max_body: Length | None = None  # bytes; None derives it from the context length
    cache_tokens: Annotated[Integer, Field(ge=0)] | None = None  # None: sized from free memory
    int8: bool = False
    speculation: Speculation = "auto"

    def read_api_key(self) -> str | None:
        variable = self.api_key_env or API_KEY_VARIABLE
        key = os.environ.get(variable, "").strip()
        if self.api_key_env and not key:
            raise UserError("`api_key_env` should name an environment variable that is set.")
        if not key and not is_loopback(self.host):
            raise UserError(
                f"Other machines can reach `{self.host}`, so it needs an API key. Put one in "
                f"{API_KEY_VARIABLE}, or omit `host` to serve only localhost."
            )
        if key and not re.fullmatch(r"[!-~]+", key):
            raise UserError(f"The key in {variable} must be printable ASCII without spaces.")
        return key or None

    def get_max_body_bytes(self, context_length: int) -> int:
        return self.max_body or max(_MIN_BODY_LIMIT_BYTES, _BODY_BYTES_PER_TOKEN * context_length)
