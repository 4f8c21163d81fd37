"""Finds what introduces a final answer, such as `Answer:`, in Granite's 12 languages.

The patterns are lowercase, and match text that `normalize_answer` has normalized.
"""

import json
import re
from itertools import islice
from typing import Literal, NamedTuple

from pluton.envs.grading.lazy_regex import compile_lazily
from pluton.envs.grading.unicode_text import HANGUL, normalize_forms

ANSWER_NOUN = (
    "answer|antwort|antwoord|respuesta|réponse|reponse|resposta|gabarito|risposta|odpověď"
    "|odpovědí|odpoved|答案|答え|正解|正答|정답|답|إجابة|اجابة|إجابه|إجابتي|جواب"
)
# An option noun is a marker only with an adjective, as in "the correct option is".
OPTION_NOUN = (
    "option|choice|choix|opción|opção|opzione|optie|alternativa|scelta|keuze|možnost|volba"
    "|选项|選項|選択肢|선택지|خيار"
)
# These nouns also head a worked solution, so every other marker has priority over them.
_SOLUTION_NOUN = "lösung|solución|solução|soluzione|solution|oplossing|řešení|解答|回答|답변|答"
ARTICLE = "the|my|die|meine|la|mi|ma|le|a|minha|la mia|het|de|mijn|moje"
CORRECT = (
    "corr?ect[aeo]?|right|best|richtig(?:e|ste)?|korrekte?|beste|bonne|bon|corret+[ao]|certa"
    "|giusta|esatta|juiste?|goede|správn(?:á|ou|ě)|正确的?|正確的?|最佳|正しい|올바른|(?:ال)?صحيحة?"
)
_FINAL = (
    "finale?|endgültige|end|eind|definitiva|définitive|definitieve|uiteindelijke|konečná|finální"
    "|最终的?|最終(?:的な?)?|最后的?|최종|(?:ال)?نهائية?"
)
COPULA = "is|(?:would|should|must) be|ist|lautet|es|sería|est|é|è|je|zní|luidt|هي|هو"
_CJK_COPULA = "(?:应该|應該|应当|应|應|就)?(?:是|为|為|选|選)|は,?|은|는"

_NOUN = f"{ANSWER_NOUN}|{_SOLUTION_NOUN}|{OPTION_NOUN}"
_KEYWORDS = (*_NOUN.split("|"), "####", "选", "選")
_MARKER = compile_lazily(
    rf"(?:{_NOUN})"
    rf"(?P<adjective>(?: (?:{CORRECT}|{_FINAL})\b){{0,2}})"
    r"(?:(?P<colon>[*_]*+ ?:|\]:?| [-\u2013\u2014=](?= ))"
    rf"|(?P<copula>[*_]*+(?: (?:{COPULA})\b(?: (?:also|daher|somit|donc|dus|tedy|quindi)\b)?"
    rf"| ?(?:{_CJK_COPULA}))(?: ?:)?)"
    r"|(?P<heading>[*_ \r]*+$)|(?P<inverted> (?=[*(]*+\w\b[*).]*+$)))"
    r"|#(?<![^\n]#)###(?= \S+$)|(?:选(?<=[故应以此我题]选)择?|選(?<=[故應以此我題]選)擇?)"
    r"(?=\W{0,3}[a-z](?![a-z]))",  # "therefore choose C"
    re.MULTILINE,
)
_PREFIX = compile_lazily(
    rf"(?<![a-z{HANGUL}\u0621-\u064a])(?:(?:{ARTICLE}) |l'|我的)?"
    rf"(?P<final>(?:{_FINAL}) ?)?(?P<correct>(?:{CORRECT}) ?)?(?:[وف]?ال)?\Z"
)
_NEGATED = compile_lazily(
    r"(?:wrong|incorrect|falsche|mauvaise|foute|verkeerde|špatná|nesprávná|错误的?|錯誤的?"
    r"|間違った|誤った|[不誤误]|틀린) ?\Z"
)
_PREDICATE = compile_lazily(
    rf" ?(?:helpful|useful|clear|based|hilfreich|útil|utile|nuttig|有帮助|基于|{CORRECT})\b"
)
_IS_OPTION, _IS_SOLUTION = (
    compile_lazily(OPTION_NOUN),
    compile_lazily(f"(?!答[案え])(?:{_SOLUTION_NOUN})"),
)
_IS_FINAL = compile_lazily(_FINAL)
_SENTENCE_FINAL_COPULA = compile_lazily(
    r"(?:です|でした|である|となります|になります|입니다|이에요|예요|だ(?<=[!-~]だ)|이다(?<=[!-~]이다))"
    r"(?=[ *]*+(?:[.,!(\r\n]|$))"
)
_JSON_KEYS = tuple(
    compile_lazily(
        rf"""(?:\{{\s*+["']?|,\s*+["'])(?:(?:{_FINAL}|{CORRECT})[ _]?)?(?:{nouns})["']? ?:\s*+""",
        re.IGNORECASE,
    )
    for nouns in (
        rf"(?:{ANSWER_NOUN})(?:[ _](?:{_FINAL}|{CORRECT}|letter|label))?",
        f"(?:selected_)?(?:{OPTION_NOUN})|label|letter|result|{_SOLUTION_NOUN}",
    )
)
_SINGLE_QUOTED = compile_lazily(r"'([^'\n]*)'")
_JSON_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
_MAX_JSON_ANSWERS = 32
_MAX_PREFIX_LENGTH = 48  # characters

# In order of priority: `Answer:` that starts a line, `answer:` in prose, `answer is`, `Solution:`.
MarkerKind = Literal["line", "inline", "phrase", "solution"]


class Marker(NamedTuple):
    kind: MarkerKind
    start: int
    end: int


def normalize_answer(text: str) -> str:
    """Applies `normalize_forms`, and drops the copula that ends a Japanese or Korean sentence."""
    return text if text.isascii() else _SENTENCE_FINAL_COPULA.sub("", normalize_forms(text))


def find_markers(text: str) -> list[Marker]:
    text = text.replace("\u0130", "i").lower()  # the only character that `lower` lengthens
    # Substring search finds the candidates several times faster than `_MARKER.finditer`.
    starts = [
        match.start()
        for keyword in _KEYWORDS
        if keyword in text
        for match in re.finditer(keyword, text)
    ]
    markers, end = [], 0
    for start in sorted(starts):
        if start >= end and (match := _MARKER.match(text, start)):
            end = match.end()
            if marker := _classify_marker(match):
                markers.append(marker)
    return markers


def _classify_marker(match: re.Match[str]) -> Marker | None:
    text, start, end = match.string, match.start(), match.end()
    if match["adjective"] is None:
        return Marker("line" if match[0] == "####" else "phrase", start, end)
    window_start = max(0, start - _MAX_PREFIX_LENGTH)
    line_start = text.rfind("\n", window_start, start) + 1 or window_start
    prefix = _PREFIX.search(text, line_start, start)
    if not prefix or _NEGATED.search(text, max(line_start, start - 12), start):
        return None
    is_qualified = prefix["final"] or prefix["correct"] or match["adjective"]
    if not is_qualified and (match["inverted"] or _IS_OPTION.match(match[0])):
        return None
    if match["copula"] or match["inverted"]:
        return None if _PREDICATE.match(text, end) else Marker("phrase", prefix.start(), end)
    starts_line = not text[line_start : prefix.start()].strip("#*_>[ \t")
    if not starts_line and (match["colon"] or "").strip("*_ ") != ":":
        return None
    if _IS_SOLUTION.match(match[0]):
        return Marker("solution", prefix.start(), end)
    if starts_line:
        return Marker("line", line_start, end)
    is_final = prefix["final"] or _IS_FINAL.search(match["adjective"])
    return Marker("line" if is_final else "inline", prefix.start(), end)


def find_json_answers(text: str, has_markers: bool = False) -> list[str]:
    """Returns the values of keys such as `answer` in the JSON objects or Python dicts of `text`.

    In prose that `has_markers`, generic keys such as `label` belong to quoted data and are ignored.
    """
    if "{" not in text or ":" not in text:
        return []
    is_prose = has_markers and not text.lstrip().startswith(("{", "[", "```"))
    for pattern in _JSON_KEYS[:1] if is_prose else _JSON_KEYS:
        keys = islice(pattern.finditer(text), _MAX_JSON_ANSWERS)
        if answers := list(filter(None, (_decode_value(text, key.end()) for key in keys))):
            return answers
    return []


def _decode_value(text: str, start: int) -> str:
    if quoted_match := _SINGLE_QUOTED.match(text, start):
        return quoted_match[1]
    try:
        value, end = _JSON_DECODER.raw_decode(text, start)
    except ValueError, RecursionError:
        return ""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        return normalize_answer(value)
    return "" if value is None or isinstance(value, dict) else text[start:end]
