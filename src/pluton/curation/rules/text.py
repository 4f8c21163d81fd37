"""Rules for a message's text. Each returns an error detail, or None."""

import re

from pluton.chat.control_tokens import CONTROL_TOKENS, FORMAT_TAGS
from pluton.core.messages import Message
from pluton.data.prose import is_code_like, strip_markdown_code

_OPENING_FENCE = re.compile(r"(?:\A|(?<=\n))[ \t]*```[\w+#-]*[ \t\r]*\n|```[\w+#-]+[ \t\r]*\n")
_TAIL_CHARACTERS = 500  # in a shorter reply, missing final punctuation is only style
_MIN_SENTENCE_WORDS = 6  # for a line to count as a sentence
_DANGLING_WORD = re.compile(
    r"[a-z,](?<! is)(?<!option)(?<!choice)(?<!answer)(?<!letter) "
    r"(?:the|an?|and|or|but|of|because|which|their|your)\Z"
)
_INCOMPLETE_LIST_ITEM = re.compile(r"\n\d{1,2}\.(?: \*\*[^*\n]*)?\Z")
# A terminated sentence, followed by words with no final punctuation.
_UNTERMINATED_SENTENCE = re.compile(
    r"[^\W\d_][.!?]\s++(?:\d++\. )?[^.!?\n|/#@]{10,} [a-z'\xdf-\xff]+\Z"
)
_UNTERMINATED_CJK_SENTENCE = re.compile(
    r"\u3002\s*+[^\u3002\uff01\uff1f\n]{8,}[\u3041-\u30ff\u4e00-\u9fff\u3001\uff0c]\Z"
)
_PUNCTUATION_OPTIONAL_LINE = re.compile(
    r"(?i)^(?:#|//|[-*] |sources?:)|\||\b(?:answer|option|choice)\b|\u7b54\u6848|\u7b54\u3048"
)

_NEXT_TURN = re.compile(r"\n(### (?:Human|User|Instruction):)")
_ANY_MARKUP = re.compile(f"{CONTROL_TOKENS.pattern}|{FORMAT_TAGS.pattern}")

_NGRAM_SIZE, _STRUCTURED_NGRAM_SIZE = 20, 100  # characters; records and tables repeat short n-grams
_LOOP_TAIL_SIZE, _MIN_LOOP_REPEATS = 400, 8
_MIN_LOOP_CHARACTERS = 40
_COARSE_PROBE_COUNT, _FINE_PROBE_COUNT = 4, 200
# A line of CSV, a table, JSON, YAML, markup or a log. `is_code_like` covers source code.
_RECORD_LINE = re.compile(
    r"\||\S[,;]\S|\":|\S {2,}\S|^\s*(?:<|(?:- )?[\w.-]+:(?: |$)|\[?\d+[-:/]\d)|^[\W\d_]*$"
    r"|^(?:[^,]{1,40}, ){2,}[^,.!?]{1,40}$|^\s{2}|[\[\](){},]$"
)
_NUMERIC_LINE = re.compile(r"^[^\w\n]*+\d[^\w\n]*+(?:\d[^\w\n]*+){1,200}$", re.MULTILINE)
_MAX_MATRIX_ROW_COUNT = 50
_STRUCTURED_WINDOW_COUNT = 5


def detect_truncation(reply: Message, is_last: bool) -> str | None:
    text = reply.content
    if reply.cut_off:
        return "it ran into a length limit, or never closes its reasoning"
    if "`" in text and text.count("```") % 2 and "````" not in text:  # noqa: SIM102
        if _OPENING_FENCE.search(text, max(0, text.rfind("```") - 40)):
            return "a code fence is never closed"
    if is_last and not reply.tool_calls and _is_mid_sentence(text.rstrip()[-_TAIL_CHARACTERS:]):
        return f"it ends in mid-sentence: ...{text.rstrip()[-40:]}"
    return None


def _is_mid_sentence(tail: str) -> bool:
    end = tail[-1:]
    if not (end.isalpha() or end in ",:\u3001\uff0c" or tail[-2:-1].isdecimal()):
        return False
    if "1. " in tail and _INCOMPLETE_LIST_ITEM.search(tail):
        return True
    line = tail.rpartition("\n")[2]
    if line.startswith(("  ", "\t", "#", "//")) or is_code_like(line):
        return False
    is_sentence = line.count(" ") >= _MIN_SENTENCE_WORDS - 1
    if is_sentence and _DANGLING_WORD.search(line[-20:]):
        return True
    if _PUNCTUATION_OPTIONAL_LINE.search(line):
        return False
    is_unterminated = len(tail) == _TAIL_CHARACTERS and (
        _UNTERMINATED_SENTENCE.search(tail) or _UNTERMINATED_CJK_SENTENCE.search(tail)
    )
    return bool(is_unterminated or (is_sentence and end in ",:"))


def detect_repetition(text: str, max_repetition: float) -> str | None:
    """A coarse estimate passes most texts early. Indentation and fenced code are ignored."""
    may_end_in_loop = text.count(text[-_NGRAM_SIZE:], -_LOOP_TAIL_SIZE) >= _MIN_LOOP_REPEATS
    if (
        not may_end_in_loop
        and _estimate_repeat_fraction(text, _COARSE_PROBE_COUNT, _NGRAM_SIZE)
        < max_repetition - 1 / _COARSE_PROBE_COUNT
    ):
        return None
    prose = strip_markdown_code(text)
    ngram_size = (
        _STRUCTURED_NGRAM_SIZE
        if is_code_like(prose) or " | " in prose or '": ' in prose
        else _NGRAM_SIZE
    )
    prose = " ".join(prose.split())
    if (
        fraction := _estimate_repeat_fraction(prose, _FINE_PROBE_COUNT, ngram_size)
    ) > max_repetition:
        return f"{fraction:.0%} of it repeats"
    is_loop = (
        max_repetition < 1
        and ngram_size == _NGRAM_SIZE
        and prose.count(prose[-_NGRAM_SIZE:], -_LOOP_TAIL_SIZE) >= _MIN_LOOP_REPEATS
    )
    return "it ends in a loop" if is_loop and len(prose) > _NGRAM_SIZE else None


def find_reply_repetition(text: str, max_repetition: float) -> str | None:
    """Like `detect_repetition`, but records and code count only if long spans repeat exactly."""
    if not (detail := detect_repetition(text, max_repetition)):
        return None
    text = strip_markdown_code(text)
    without_matrix, row_count = _NUMERIC_LINE.subn("", text)
    if 1 < row_count <= _MAX_MATRIX_ROW_COUNT:  # the rows of a small matrix may all be equal
        return detect_repetition(without_matrix, max_repetition) and _find_record_loop(
            text, max_repetition, detail
        )
    return _find_record_loop(text, max_repetition, detail)


def _find_record_loop(text: str, max_repetition: float, detail: str) -> str | None:
    lines = text.splitlines()
    record_size = sum(len(s) for s in lines if _RECORD_LINE.search(s) or is_code_like(s))
    if 2 * record_size < len(text):
        return detail
    text = " ".join(text.split())
    window_size = max(_STRUCTURED_NGRAM_SIZE, len(text) // _STRUCTURED_WINDOW_COUNT)
    # A window this long spans a whole record, and so includes the fields in which records differ.
    is_loop = _estimate_repeat_fraction(text, _FINE_PROBE_COUNT, window_size) > max_repetition
    return detail if is_loop or (max_repetition < 1 and _has_periodic_tail(text)) else None


def _has_periodic_tail(text: str) -> bool:
    tail = text[-_LOOP_TAIL_SIZE:]
    return text.rfind(tail, -len(tail) - _STRUCTURED_NGRAM_SIZE, -1) >= 0


def _estimate_repeat_fraction(text: str, probe_count: int, ngram_size: int) -> float:
    """Returns the fraction of evenly spaced character n-grams that also occur earlier."""
    if len(text) < ngram_size + _MIN_LOOP_CHARACTERS:
        return 0
    step = (len(text) - ngram_size) // probe_count or 1
    starts, repeats = range(step - step // 4, len(text) - ngram_size, step), 0
    for start in starts:
        repeats += text.find(text[start : start + ngram_size]) < start
    return repeats / len(starts)


def find_template_token(text: str, is_reply: bool) -> str | None:
    """Ignores tokens inside backticks, where they are quoted and not leaked."""
    if is_reply and "\n### " in text and (turn := _NEXT_TURN.search(strip_markdown_code(text))):
        return f"it goes on with {turn[1]}"
    if (">" not in text and "[" not in text) or not _ANY_MARKUP.search(text):
        return None
    prose = strip_markdown_code(text)
    tags = FORMAT_TAGS.findall(prose)
    is_strikethrough = "<s>" in tags and not (prose.startswith("<s>") and prose.endswith("</s>"))
    leaked_tokens = CONTROL_TOKENS.findall(prose) + ["</s>"] * (
        "</s>" in tags and not is_strikethrough
    )
    leaked_tokens += [tag for tag in tags if is_reply and tag not in ("<s>", "</s>")]
    return f"it holds {leaked_tokens[0]}" if leaked_tokens else None
