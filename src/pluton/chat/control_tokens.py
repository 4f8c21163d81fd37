"""Patterns that find the control tokens of common chat formats in plain text."""

import re

CONTROL_TOKENS = re.compile(
    r"<[|\uff5c][\w\u2581:.-]{1,40}[|\uff5c]>"  # ChatML, Granite, Llama 3, gpt-oss, DeepSeek
    r"|<\|\w{1,20}>|<\w{1,20}\|>|<(?:start|end)_of_turn>|<(?:[be]os|pad)>"  # Gemma
    r"|<</?SYS>>|\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\]"
)
# These also have legitimate uses, in HTML and in system prompts that describe a format.
FORMAT_TAGS = re.compile(r"</?(?:s|think|tool_call|tool_response)>")
