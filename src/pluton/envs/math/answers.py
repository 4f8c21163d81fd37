"""Extracts the final answer from a reply, and from a task's `answer`."""

# ruff: noqa: RUF001

import re
from decimal import Decimal
from typing import Literal

from pluton.envs.math.notation import SPACED_DIGITS, normalize_prose, unwrap_text
from pluton.envs.math.plain import MAX_ANSWER_CHARACTERS, parse_answer
from pluton.envs.math.units import parse_unit
from pluton.envs.math.words import OPERATOR_WORD, SCALE_WORD

type AnswerFormat = Literal["any", "marked", "boxed"]

_MAX_ANSWERS = 16

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*+(\{)|\s++([^\s$]+))")
# In `$\boxed{3}$ million`, the scale word is part of the answer. CJK ones also start other words.
_SCALE_AFTER_BOX = re.compile(
    rf"(?:[ $*]|\\[ ,)]|\\text\{{)*+(?=[^\W\d]{{2}}(?<![\u3040-\ud7af])|[万萬亿億])({SCALE_WORD})"
)
_MINUS_BEFORE_BOX = re.compile(r"(?:[=$]|\\\() ?-$")  # not a list's bullet, or a dash
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# A blank to fill in, or an echo of the instruction.
_PLACEHOLDER = re.compile(
    r"(?:\\[hv]?phantom\s*+\{(?:[^{}]|\{[^{}]*+\})*+\}|\\hspace\{[^{}]*+\}|\\[,;:!_ ]"
    r"|\\(?:q?quad|square|Box|[lc]?dots|text\w*+|underline)\b|[\s?？_.…□~{}<>]"
    r"|(?i:(?:your |final )*+answer(?: here)?))*+"
)
_LABEL = (
    r"(?i:\b(?:answer|antwort|réponse(?: finale)?|respuesta(?: final)?|resposta(?: final)?"
    r"|risposta(?: finale)?|antwoord|odpověď|الإجابة|الجواب)|答案|答え|解答|回答|정답|답|答)"
)
# `#### 2. Next step` is a heading, and not GSM8K's marker.
_HASHES = r"(?<!#)####(?!#| \d++[.)] )"
_MARKER = re.compile(
    rf"{_HASHES}|(?=[AaRrOoا答解回정답]){_LABEL}"
    r"(?:\**+(?: is\b:?|\s?[:：]|是|为|は)|\**+$(?=\n))|^A:",
    re.MULTILINE,
)
# A label counts as a mark where it starts a line or a sentence, after at most two words.
_STRICT_MARKER = re.compile(
    rf"{_HASHES}|(?:^|(?<=[.!。]))[#*_> \t]{{0,12}}+(?!(?i:wrong|incorrect|not?)\b)"
    rf"(?:\w{{1,12}},? ){{0,2}}(?:最终|最終|최종 ?)?{_LABEL}[*_]*+(?: ?[:：]|$(?=\n))",
    re.MULTILINE,
)
_FIRST_LINE = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$|[^\n]*", re.DOTALL)
_INLINE_MATH = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[^.\s])[.!] (?=[A-Z])|。")
_CALCULATOR_ANNOTATION = re.compile(r"<<[^<>=]*+=[^<>]*+>>")  # GSM8K's
_PROSE_WORD = re.compile(r"(?<![\\\w{])(?!sqrt|pi\b|sin|cos|tan|log|ln\b)[^\W\d_]{2,}")

_HEADING = re.compile(r"####(?= \**[A-Za-z][^\n]{0,80}\n\s*+\S)")
# Matches what follows an `Answer:` line that is the heading of a worked solution.
_WORKED_SOLUTION = re.compile(r"[*_: \r]*+\n[\s*]*+(?:\d+[.)] )?[*A-Za-z]")
_UNIT_EXPONENT = re.compile(r"(?<=[a-z]{2}| m)\^\{?[23]\}?")
_PARENTHETICAL = re.compile(r"(?<=\S) \((?!or\b)[^()]*\)")
_PARENTHESIZED_SCALE = re.compile(rf"(?<=\d) \(({SCALE_WORD})\)")
_NUMBER = re.compile(
    r"(?=[-\d.\\])(?:(?<![A-Za-z\d)])-)?(?:\d+ \d+/\d+|\d*\\frac\{\d+\}\{\d+\}|"
    rf"(?:{SPACED_DIGITS}|\d+|(?<![\w.])(?=\.\d))(?:[.,]\d+)*"
    r"(?:/\d+|[eE][-+]?\d+| ?(?:\\times|\\cdot|[x*]) ?10\^\{?[-+]?\d+\}?)?)"
    rf"(?:(?=[ -]?[^\W\d])(?:[ -]?{SCALE_WORD}(?:(?<![a-z])\d+)?)+)?(?: ?%)?"
)
# Matches a connector that makes a number one of several guesses, or a part of a formula.
_CONNECTOR = (
    r"(?: ?(?:[-,;:+*]|\\times|\\pm) ?| |,? (?:and|to) "
    r"|[^.\n\d]{0,20}(?:[ (](?:or|oder|ou|o|nebo) |或者?|または|또는) ?(?:maybe |perhaps )?)"
)
_INVALID_PREFIX = re.compile(
    rf"(?:\d{_CONNECTOR}|[{{^_]|(?<![<>])[<>] ?|\\(?:sqrt(?:\[\d\])?|pm|[lgn]eq?) ?\(?|"
    r"sqrt\(|\\pi ?/"
    r"|(?:\bnot|n't(?: be)?|\bnicht|\bnegative|\bminus) |不是)$"
)
# Matches a marked line in which the number is a bound or an operand, or that abstains.
_NON_ANSWER = re.compile(
    r"\b(?:(?:more|less|fewer|greater|smaller|larger|other) than|(?:anything|all) but|except"
    r"|(?:half|third|quarter|root|square|cube) of|twice) \W{0,3}\d"
    r"|\bI (?:cannot|can't|do not|don't|am unable to) (?:know|solve|answer|determine|tell)\b",
    re.IGNORECASE,
)
_ALTERNATIVE_GUESS = re.compile(
    r"[.(] ?(?:or|maybe|perhaps|possibly)\b[a-z ,]{0,12}-?\d+\W*$", re.I
)
_INVALID_SUFFIX = re.compile(
    rf"{_CONNECTOR}-?\d| ?(?:\^|\\(?:sqrt|pi|frac|times|cdot))| [xyi]\b(?!')|"
    r"\.?\\(?:overline|dot|bar)"
    r"| (?:and an? (?:half|third|quarter)|or (?:more|less|fewer)|is (?:not|wrong|incorrect))\b|半"
)
_NEXT_WORD = re.compile(r"([A-Za-z]+)| ([a-z]+)(?=[ .]*$)")
# In "she pays 14 for the 16 glasses", the last number only restates the question.
_TRAILING_QUALIFIER = re.compile(
    r"(\d[^.\n\d=]{0,40}?)(?<!results)(?<!resulting) (?:for|from|after|in|over) "
    r"(?:the |all |these |his |her |their )?\d+ [a-z]+[a-z ]{0,30}\W*$"
)


def extract_gold_answer(answer: str | float) -> str:
    """Reads a bare answer, or a worked solution that ends in a box or a marker such as `#### n`."""
    if not isinstance(answer, str):
        return format(Decimal(str(answer)), "f")
    return ", ".join(
        dict.fromkeys(extract_boxed_answers(answer) or [_MARKER.split(answer)[-1].strip()])
    )


def extract_answers(reply: str, expects_number: bool, answer_format: AnswerFormat) -> list[str]:
    """Returns the distinct final answers. Raises ValueError with the cause if there is none."""
    text = reply.rpartition("</think>")[2]
    if "<think>" in text:
        raise ValueError("the reply ends inside its reasoning")
    if (answers := extract_boxed_answers(text, includes_scale=expects_number)) is None:
        raise ValueError("a box is not closed")
    if answer_format != "boxed":
        answers += [_read_marked_line(line, expects_number) or line for line in _find_tags(text)]
    if not answers and answer_format == "marked":
        answers = _extract_marked_answers(text, expects_number)
    elif not answers and answer_format == "any":
        answers = [answer] if (answer := _extract_from_prose(text, expects_number)) else []
    if not (answers := list(dict.fromkeys(answers))):
        raise ValueError(f"no {'final' if answer_format == 'any' else answer_format} answer")
    if len(answers) > _MAX_ANSWERS or max(map(len, answers)) > MAX_ANSWER_CHARACTERS:
        raise ValueError(f"over {_MAX_ANSWERS} answers, or over {MAX_ANSWER_CHARACTERS} characters")
    return answers


def extract_boxed_answers(text: str, includes_scale: bool = False) -> list[str] | None:
    """Returns the content of each non-placeholder `\\boxed{}`, or None if one is unclosed."""
    boxes, position = [], 0
    while box := _BOX.search(text, position):
        position, depth = box.end(), int(bool(box[1]))
        while depth:
            if not (brace := _BRACE.search(text, position)):
                return None
            position, depth = brace.end(), depth + {"{": 1, "}": -1}.get(brace[0], 0)
        boxes.append((text[box.end() : position - 1] if box[1] else box[2]).strip())
        if _MINUS_BEFORE_BOX.search(text, max(0, box.start() - 4), box.start()):
            boxes[-1] = f"-{boxes[-1]}" if boxes[-1].isdecimal() else f"-({boxes[-1]})"
        if includes_scale and boxes[-1][-1:].isdigit():
            scale = _SCALE_AFTER_BOX.match(text, position)
            boxes[-1] += f" {scale[1]}" if scale else ""
    return [content for content in boxes if not _PLACEHOLDER.fullmatch(content)]


def _find_tags(text: str) -> list[str]:
    """Returns the content of each closed `<answer>` tag that holds no box or placeholder."""
    parts = (part.partition("</answer>") for part in text.split("<answer>")[1:])
    contents = [content.strip() for content, closing_tag, _ in parts if closing_tag]
    if len(contents) > _MAX_ANSWERS:
        raise ValueError(f"over {_MAX_ANSWERS} answer tags")
    return [c for c in contents if not _BOX.search(c) and not _PLACEHOLDER.fullmatch(c)]


def _get_first_line(text: str) -> str:
    match = _FIRST_LINE.match(text.lstrip(" \t\r\n*_:")[:MAX_ANSWER_CHARACTERS])
    return match[0].strip() if match else ""


def _find_formulas(line: str) -> list[str]:
    return ["".join(groups).strip() for groups in _INLINE_MATH.findall(line)]


def _is_bare_value(line: str) -> bool:
    """Returns whether a line is a number or a formula, with at most a unit."""
    answer = parse_answer(line)
    return bool(answer.numbers) or not _PROSE_WORD.search(unwrap_text(answer.value))


def _extract_marked_answers(text: str, expects_number: bool) -> list[str]:
    """Returns the last marked line's answer, and the bare values that earlier lines marked."""
    markers = list(_STRICT_MARKER.finditer(text))[-4 * _MAX_ANSWERS :]
    answers: list[str] = []
    for marker in reversed(markers):
        line = _get_first_line(text[marker.end() : marker.end() + 2 * MAX_ANSWER_CHARACTERS])
        is_word = not expects_number and marker is markers[-1] and " " not in line
        is_last_label = marker[0] != "####" and not answers
        if line and (is_last_label or is_word or _is_bare_value(line)):
            answers.insert(0, _read_marked_line(line, expects_number) or line)
    return answers


def _read_marked_line(line: str, expects_number: bool) -> str | None:
    """Returns the value that a line is or starts with, or the only one in its first sentence."""
    if len(line) > MAX_ANSWER_CHARACTERS:
        return None
    if line.isdecimal():
        return line
    line = _CALCULATOR_ANNOTATION.sub("", line)
    sentence = _SENTENCE_END.split(line, maxsplit=1)[0].strip(" *_")
    if not expects_number:
        return sentence if _is_bare_value(sentence) else ", ".join(_find_formulas(line)) or sentence
    if _ALTERNATIVE_GUESS.search(line):
        return line
    sentence = _PARENTHETICAL.sub("", _PARENTHESIZED_SCALE.sub(r" \1", sentence)).rstrip("!")
    if _is_bare_value(sentence):
        return sentence
    if not sentence[:1].isdigit() and _NON_ANSWER.search(sentence):
        return None
    formulas = _find_formulas(sentence)
    if len(formulas) == 1 and "\\" in formulas[0] and _is_bare_value(formulas[0]):
        return None if re.search(r"\d", _INLINE_MATH.sub("", sentence)) else formulas[0]
    sentence = normalize_prose(sentence).rpartition("=")[2].strip()
    if _NUMBER.match(sentence) or len(_NUMBER.findall(sentence)) == 1:
        return _find_number(sentence, 0) or sentence
    return None


def _extract_from_prose(text: str, expects_number: bool) -> str | None:
    """Returns what follows the last marker, or else the last number or formula."""
    *earlier_parts, last_part = _MARKER.split(_HEADING.sub("", text) if expects_number else text)
    line = _get_first_line(last_part) if earlier_parts else ""
    has_more_lines = line != last_part.strip(" \t\r\n*_:")
    is_heading = expects_number and has_more_lines and _WORKED_SOLUTION.match(last_part)
    if line and not is_heading and (answer := _read_marked_line(line, expects_number)):
        return answer
    ending = text.rstrip()[-MAX_ANSWER_CHARACTERS:]
    last_line = ending.rpartition("\n")[2]
    formulas = _find_formulas(last_line)
    if not expects_number:
        return formulas[-1] if formulas else last_line.strip(" *.")
    if formulas and re.search("frac|overline", value := formulas[-1].rpartition("=")[2]):
        return value
    ending = normalize_prose(ending)
    ending = _UNIT_EXPONENT.sub("", ending) if "^" in ending else ending
    if re.search(r"\d", last_line := ending.rpartition("\n")[2]):
        ending = last_line
    return _find_number(_TRAILING_QUALIFIER.sub(r"\1", ending), -1)


def _find_number(text: str, index: int) -> str | None:
    """Returns the number at `index` with its scale word, unless its context invalidates it."""
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    number = numbers[index]
    prefix = text[max(0, number.start() - 40) : number.start()]
    if _INVALID_PREFIX.search(prefix) or _INVALID_SUFFIX.match(text, number.end()):
        return None
    if word := _NEXT_WORD.match(text, number.end()):
        is_variable = word[1] and word[1] not in ("m", "g", "am", "pm") and not parse_unit(word[1])
        if is_variable or (word[2] and _is_operator_or_product(word[2])):
            return None
    if re.search("千[米克瓦卡焦]$", text[: number.end() + 1]):  # the prefix kilo, not a scale word
        return number[0][:-1]
    return re.sub(r"(?<=\d)-(?=[^\W\d])", " ", number[0])


def _is_operator_or_product(word: str) -> bool:
    """Returns whether `word` is an operator or a product of variables such as `ab`."""
    return bool(OPERATOR_WORD.fullmatch(word) or re.fullmatch("ab|abc|bc|xy|xz|yz|xyz", word))
