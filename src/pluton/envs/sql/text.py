"""Extracts SQL from a reply, and parses it without running it."""

import re

from pluton.envs.grading.fences import extract_code_blocks

_LANGUAGES = ("sql", "sqlite", "sqlite3", "mysql", "postgresql", "postgres")
_TOKEN = re.compile(
    r"""--[^\n]*+|/\*.*?(?:\*/|\Z)|'[^']*+'?|"[^"]*+"?|`[^`]*+`?|\[[^\]]*+\]?|[\w$]++|\S""", re.S
)
_SELECT = re.compile(r"\bselect\b", re.I)
_FROM = re.compile(r"\bfrom\b", re.I)
_QUERY = r"(?:select\b|with\s++(?:recursive\s++)?\w++\s*+(?:\(|as\b))"
_IS_SQL = re.compile(rf"{_QUERY}|values\b|--|/\*", re.I)
_PROSE_BEFORE_QUERY = re.compile(rf"(?::|\.(?= *\r?\n))\s++(?={_QUERY})", re.I)
_PROSE_AFTER_QUERY = re.compile(r";[ \r]*+\n\s*+(?=[A-Z][a-z]++[ :,])")
_QUERY_LINE_START = re.compile(rf"^{_QUERY}", re.I | re.M)
_MAX_BLOCKS = 100  # bounds the substring searches between blocks
_LABEL = re.compile(r"\A(?:sqlite|sql)\b:?", re.I)
_LIMIT = re.compile(r"(?:LIMIT (?:(\d+) , )?(?:- )?\d+(?: OFFSET (\d+))?)?")


def extract_query(reply: str) -> str:
    """Returns the last block that has a SELECT and is not a fragment of the previous one."""
    blocks = extract_code_blocks(reply, _LANGUAGES) or [""]
    query, *later_blocks = list(filter(_SELECT.search, blocks))[-_MAX_BLOCKS:] or blocks[-1:]
    for block in later_blocks:
        query = query if _is_fragment(block, query) else block
    query = query.strip()
    query = _LABEL.sub("", query.strip("`") if query[:1] == "`" else query).strip()
    return query if "```" in reply else _strip_prose(query)


def _is_fragment(block: str, query: str) -> bool:
    if not _FROM.search(block):
        return bool(_FROM.search(query))
    fragment, full_query = (" ".join(text.casefold().split()) for text in (block, query))
    # A prefix of a query may be a corrected query, unless it lacks the original's `;`.
    return fragment in full_query and (
        full_query.endswith(";") or not full_query.startswith(fragment)
    )


def _strip_prose(text: str) -> str:
    if not _IS_SQL.match(text):
        text = _PROSE_BEFORE_QUERY.split(text, maxsplit=1)[-1]
    query, *rest = _PROSE_AFTER_QUERY.split(text, maxsplit=1)
    return text if any(map(_QUERY_LINE_START.search, rest)) else query


def parse_ordering(query: str) -> tuple[str, int] | None:
    """Returns the query up to the end of its top-level ORDER BY and its OFFSET, if it has one."""
    depth, top_level_tokens = 0, []
    for token in _TOKEN.finditer(query):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth and not token[0].startswith(("--", "/*", ";")):
            top_level_tokens.append(token)
    words = [token[0].upper() for token in top_level_tokens]
    if "ORDER" not in words:
        return None
    end = words.index("LIMIT") if "LIMIT" in words else len(words)
    if not (limit := _LIMIT.fullmatch(" ".join(words[end:]))):
        return query, 0  # no sort key can be appended, so ties must keep the gold order
    return query[: top_level_tokens[end - 1].end()], int(limit[1] or limit[2] or 0)
