"""Detects a tool call that is written in a format that the chat template does not parse."""

import re
from collections.abc import Iterable
from functools import lru_cache

from pluton.envs.grading.lazy_regex import compile_lazily

# Hermes, Qwen, Granite 3, Llama 3, Mistral, DeepSeek, Gemma, Phi, InternLM, Claude and gpt-oss.
_CALL_TOKEN = compile_lazily(
    r"(?:<[|\uff5c]?/?(?:\w{1,16}:)?(?:tool[_\u2581]?(?:call|use|code)|(?:start_)?function_?call"
    r"|python_(?:tag|start)|action_start"
    r"|function(?:=|>(?=\s*+[\w{]++[<({\n]))|(?:invoke|function|tool) name ?=)"
    r"|\[/?TOOL_(?:CALLS?|REQUEST)\]|\u273fFUNCTION\u273f)(?![\w|]*+>?`(?!`))",
    re.IGNORECASE,
)
_NAME_KEY = r"(?:\w{0,12}(?:name|tool|function|action|call)|tool_?id|func|fn|api)"
_OTHER_NAME_KEY = r"(?:method|command|operation|type|id|use|recipient|endpoint|skill|plugin)"
_ARGUMENTS_KEY = r"(?:(?:tool|action|function)[_ ]?)?(?:arguments|args|kwargs|param\w{0,5}|inputs?)"
_QUOTE = r"""\\?["']"""
_NO_TOOL = r"(?!\W{0,3}(?:none|null|n/a|final.?answer|finish|no.?(?:tool|action)|respond)\b)"
# The next patterns match a call to any name, which need not be one of the task's tools.
_JSON_NAME = compile_lazily(
    rf"{_QUOTE}{_NAME_KEY}{_QUOTE}\s*+:\s*+{_QUOTE}{_NO_TOOL}", re.IGNORECASE
)
_JSON_ARGUMENTS = compile_lazily(
    rf"{_QUOTE}(?:{_ARGUMENTS_KEY}{_QUOTE}\s*+:\s*+[\"']?\{{|(?:action|tool)_input{_QUOTE}"
    rf"|arguments{_QUOTE}\s*+:|tool{_QUOTE}: ?{_QUOTE}\w++{_QUOTE},\s*+{_QUOTE}{_ARGUMENTS_KEY})",
    re.IGNORECASE,
)
_REACT_CALL = compile_lazily(
    rf"^[*# \t]*+action(?: ?\d+)?[*]*+:[* ]*+{_NO_TOOL}.++\s++[*# \t]*+action.input\b",
    re.IGNORECASE | re.MULTILINE,
)
_PYTHON_CALL_LIST = compile_lazily(
    r"(?:```\w*+\n)?\[\s*+[A-Za-z_][\w.]*+\(\s*+(?:\w++ ?=|\)\s*+\])"
)
_OTHER_TOKENS = ("```tool_code", "```tool_call", "to=functions.", "functools[")


def find_call_token(text: str) -> str | None:
    """Returns the text from the first special token that starts a call, if there is one."""
    match = _CALL_TOKEN.search(text)
    return text[match.start() :] if match else None


def find_unparsed_call(text: str, tool_names: Iterable[str]) -> str | None:
    """Returns the text from the first call in any format. A mention of a tool is not a call."""
    if call := find_call_token(text):
        return call
    for token in _OTHER_TOKENS:
        if token in text:
            return text[text.index(token) :]
    for name in tool_names:
        for spelling in {name, name.replace(".", "_")}:  # OpenAI's API allows no dot in a name
            if spelling in text and (call := _find_named_call(text, spelling)):
                return call
    match = _PYTHON_CALL_LIST.match(text)
    if not match and "{" in text and _JSON_ARGUMENTS.search(text):
        match = _JSON_NAME.search(text)
    if not match and "nput" in text:
        match = _REACT_CALL.search(text)
    return text[match.start() :] if match else None


def _find_named_call(text: str, name: str) -> str | None:
    # One pattern serves all names, because compiling one for each tool costs more than grading.
    masked = text.replace("\0", " ").replace(name, "\0")
    match = _compile_named_call("_" in name or "." in name or not name.islower()).search(masked)
    return masked[match.start() :].replace("\0", name) if match else None


@lru_cache(maxsize=2)
def _compile_named_call(is_identifier: bool) -> re.Pattern[str]:
    """Matches a call to the name NUL. Unless `is_identifier`, the name is also a common word."""
    name = r"(?:(?:functions?|tools?|default_api|api)[.:])?\0"
    literal = r"""["'{\[]|-?\d|true\b|false\b""" if is_identifier else """["'{]"""
    key = rf"(?:{_NAME_KEY}|{_OTHER_NAME_KEY})"
    forms = (
        # Python or JavaScript
        rf"""(?<!\w){name}(?:\.call)?\(\s*+(?:\w++ ?=|\w++: ?["'\d]|\*\*\{{|{literal})""",
        rf"^[ \t\[`>]*+(?:(?:\w++ = |await |print\(|call:? )){{0,2}}{name}\(.*\)[\]`; \r]*+$",
        # JSON or a Python dict, with the name as a value or as a key
        rf"(?:{_QUOTE}{key}{_QUOTE}|[{{,]\s*+{key})\s*+:\s*+{_QUOTE}{name}{_QUOTE}",
        rf"{_QUOTE}{name}{_QUOTE}\s*+(?::\s*+\{{|,\s*+(?:{_QUOTE}{_ARGUMENTS_KEY}{_QUOTE}|\{{))",
        # The name, then its arguments as JSON
        rf"(?<![\w.]){name}[`*]*+(?: with)?"
        r"(?:\[ARGS\]|:?\s*+(?:```\w*+\s*+)?\{\s*+(?:[\"'}]|\w++ ?:))",
        # ReAct, YAML and XML
        rf"\baction(?: ?\d+)?[*]*+:[*`\[ ]*+{name}(?:[`*\]]*+[ \r]*+$|[\[(]|[ ,]*+action.input)",
        rf"^[*# \t]*+(?:tool|function)[ _]?call[*]*+:[*` ]*+{name}(?!\w)",
        rf"\b{key}[*]*+:[*`\"' ]*+{name}[`*\"',]*+\s++[-* ]*+{_ARGUMENTS_KEY}[*]*+:",
        rf"<{name}(?:>\s*+[<{{]|\s++\w++=|\s*+/>)|</{name}>|<{key}>\s*+{name}\s*+<",
        rf"<\w++ name=[\"']{name}[\"']",
    )
    return re.compile("|".join(forms), re.IGNORECASE | re.MULTILINE)
