"""The sampling defaults that a model publishes in generation_config.json."""

from typing import Any

import msgspec

from pluton.core.console import log_info
from pluton.serve.requests import GenerationRequest

# The keys that vLLM reads, with their names in a request. Like vLLM, this ignores `do_sample`.
_REQUEST_KEYS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def read_sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the values by their keys in a request, and logs those that it uses or ignores."""
    defaults = {}
    for config_key, request_key in _REQUEST_KEYS.items():
        if (value := generation_config.get(config_key)) is None:
            continue
        try:
            msgspec.convert({request_key: value}, GenerationRequest)
        except msgspec.ValidationError as error:
            log_info(f"Ignoring `{config_key}: {value!r}` in generation_config.json: {error}.")
        else:
            defaults[request_key] = value
    if generation_config.get("min_p"):
        log_info("Ignoring `min_p` in generation_config.json, which Pluton does not support.")
    if defaults:
        values = ", ".join(f"{key} {value}" for key, value in defaults.items())
        log_info(f"Sampling defaults from generation_config.json: {values}.")
    return defaults
