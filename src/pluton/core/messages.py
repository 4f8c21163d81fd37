"""Conversations, as environments and data files see them."""

from typing import Any, Literal

# A frozen dataclass is 20 times slower to construct, and curation creates millions of messages.
from msgspec import Struct
from msgspec.structs import replace

Role = Literal["system", "user", "assistant", "tool"]
Thinking = Literal["on", "off", "low"]


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


class Message(Struct, frozen=True):
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    trained: bool = True  # False keeps an assistant turn as context only
    cut_off: bool = False  # a sampled reply that was truncated at the length limit

    @property
    def is_silent(self) -> bool:
        return not self.content.strip() and not self.tool_calls

    def as_openai(self) -> dict[str, Any]:
        """Returns an OpenAI-format dict without empty keys, with tool arguments as objects."""
        result: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            result["reasoning_content"] = self.reasoning
        if self.tool_calls:
            result["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"id": call.id} if call.id else {})
                for call in self.tool_calls
            ]
        if self.tool_call_id:
            result["tool_call_id"] = self.tool_call_id
        if self.name:
            result["name"] = self.name
        return result


class Conversation(Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # OpenAI tool definitions
    documents: tuple[dict[str, Any], ...] = ()

    def with_messages(self, *messages: Message) -> "Conversation":
        return replace(self, messages=(*self.messages, *messages))

    def get_prefix(self, index: int) -> "Conversation":
        return replace(self, messages=self.messages[:index])

    def with_examples(self, examples: "Conversation | None") -> "Conversation":
        """Inserts few-shot `examples` after the system message."""
        if examples is None:
            return self
        system_count = int(self.messages[0].role == "system")
        messages = (
            *self.messages[:system_count],
            *examples.messages,
            *self.messages[system_count:],
        )
        return replace(self, messages=messages)
