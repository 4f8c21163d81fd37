"""Converts NeMo-Gym's rows and verifier results, which use OpenAI's Responses API format."""

import json
import math
from collections.abc import Sequence
from typing import Any

from pluton.core.errors import GraderFault, UserError
from pluton.core.messages import Conversation, Message
from pluton.data.formats.tool_formats import (
    decode_json_field,
    normalize_tool_definition,
    parse_object_list,
)
from pluton.data.formats.tool_schemas import strip_null_padding
from pluton.rewards.failures import ReplyError

Json = dict[str, Any]

REQUEST_KEY = "responses_create_params"
_RESULT_KEYS = (
    "response",
    "reward",
    "reward_reason",
    "mask_sample",
    "failure_kind",
    "failure_reason",
)


def remove_result_keys(task: Json) -> Json:
    """Removes an earlier rollout's results, because a server would fail on them or echo them."""
    return {key: value for key, value in task.items() if key not in _RESULT_KEYS}


def parse_request(task: Json) -> Json | None:
    """Returns the row's request, without the nulls and JSON quoting that a table format adds."""
    if not (request := decode_json_field(task.get(REQUEST_KEY), REQUEST_KEY)):
        return None
    if not isinstance(request, dict) or not request.get("input"):
        raise UserError(f"`{REQUEST_KEY}` must be an object with an `input`.")
    request = strip_null_padding(request)
    if "tools" in request:
        request["tools"] = [
            _flatten_tool(normalize_tool_definition(tool))
            for tool in parse_object_list(request["tools"], "tools")
        ]
    return request


def build_request(conversation: Conversation) -> Json:
    """Builds a request for a row that has only a plain prompt."""
    transcript, ids = ResponseBuilder(), list[str]()
    for message in conversation.messages:
        if message.role == "assistant":
            ids = transcript.add_reply(message)
        elif message.role == "tool" and ids:
            transcript.add_results([ids.pop(0)], [message.content])
        else:
            transcript.items.append({"role": message.role, "content": message.content})
    return {"input": transcript.items, "tools": list(map(_flatten_tool, conversation.tools))}


def _flatten_tool(tool: Json) -> Json:
    """Flattens a tool. The server requires `parameters` and `strict`, though they may be null."""
    function = tool["function"]
    missing_fields = {key: None for key in ("parameters", "strict") if key not in function}
    return {"type": "function"} | function | missing_fields


class ResponseBuilder:
    """Records an episode as the items of a response's `output`."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._is_truncated = False

    def _add_item(self, kind: str, **item: Any) -> None:
        self.items.append({"type": kind, "id": f"item_{len(self.items)}"} | item)

    def add_reply(self, reply: Message) -> list[str]:
        """Returns the ids of its calls."""
        self._is_truncated, ids = reply.cut_off, []
        if reply.reasoning:
            self._add_item("reasoning", summary=[{"type": "summary_text", "text": reply.reasoning}])
        # Add an empty message too: a verifier that finds none may fail, leaving it unscored.
        if reply.content or not reply.tool_calls:
            text = {"type": "output_text", "text": reply.content, "annotations": []}
            status = "incomplete" if reply.cut_off else "completed"
            self._add_item("message", role="assistant", status=status, content=[text])
        for call in reply.tool_calls:
            ids.append(f"call_{len(self.items)}")
            arguments = json.dumps(call.arguments)
            self._add_item("function_call", call_id=ids[-1], name=call.name, arguments=arguments)
        return ids

    def add_results(self, ids: Sequence[str], outputs: Sequence[str]) -> None:
        for call_id, output in zip(ids, outputs, strict=True):
            self._add_item(
                "function_call_output", call_id=call_id, output=output, status="completed"
            )

    def build_response(self, request: Json, is_complete: bool) -> Json:
        return {
            "id": "response",
            "object": "response",
            "created_at": 0,
            "model": "policy",
            "status": "completed" if is_complete else "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_truncated else None,
            "output": self.items,
            "tools": request.get("tools", []),
            "tool_choice": request.get("tool_choice", "auto"),
            "parallel_tool_calls": request.get("parallel_tool_calls", True),
        }


def parse_verifier_reward(result: Any) -> float:
    result = result if isinstance(result, dict) else {}
    legacy_config = result.get("instance_config")  # the flag's location in older servers
    if result.get("mask_sample") or (
        isinstance(legacy_config, dict) and legacy_config.get("mask_sample")
    ):
        causes = (result.get(key) for key in ("failure_kind", "failure_reason"))
        cause = ": ".join(str(cause) for cause in causes if cause) or "it gave no reason"
        raise GraderFault(f"the NeMo-Gym server masked the sample: {' '.join(cause[:500].split())}")
    reward = result.get("reward")
    if not isinstance(reward, int | float) or not math.isfinite(reward):
        raise ReplyError(f"the NeMo-Gym server's `reward` is {reward!r:.60}, not a number")
    return float(reward)
