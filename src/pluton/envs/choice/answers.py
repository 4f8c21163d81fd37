"""Decides which option of a multiple-choice question a reply selects."""

import re
from decimal import Decimal
from functools import lru_cache

from pluton.envs.grading.answer_markers import (
    ANSWER_NOUN,
    ARTICLE,
    COPULA,
    CORRECT,
    OPTION_NOUN,
    find_markers,
    normalize_answer,
)
from pluton.envs.grading.extraction import (
    HEDGE,
    extract_revised_answer,
    extract_stated_answers,
    is_sentence,
    strip_code_fence,
)
from pluton.envs.grading.lazy_regex import compile_lazily
from pluton.envs.grading.unicode_text import HANGUL, UNSPACED

_MAX_ANSWER_LENGTH = 2000  # characters
_MAX_ANSWERS = 26
_MAX_LINES = 200
_ARABIC_LABELS = dict(zip("أاإبجده", "AAABCDE", strict=True))

_CJK = UNSPACED + HANGUL
_SCRIPT_BOUNDARY = compile_lazily(rf"(?<=[{_CJK}])(?=[A-Za-z0-9])|(?<=[A-Za-z0-9])(?=[{_CJK}])")
_MARKUP = compile_lazily(r"\*\*|__|[$`]|\\[()]")
_EMPHASIS = compile_lazily(r"""\A[*_"'](.+?)[*_"'](?!\w)""")
_CHECK_MARK = compile_lazily(r"(?<=.)[\u2705\u2713\u2714]\ufe0f?")
_OPTION_WORD = rf"(?i:{OPTION_NOUN}|letter|letra|lettre|lettera|buchstabe|{ANSWER_NOUN})"
_LEADING_LABEL = compile_lazily(
    rf"(?:(?i:(?:{ARTICLE}) |l'|ال)?{_OPTION_WORD} ?|(?:la|a) (?=[(\"]?[A-Z]\b)|[选選第]择? ?"
    r"|I(?: would|'d)? (?:choose|pick|select|go with) (?:option )?|(?:Richtig|Korrekt) ist )?"
    r"[(\[\"]?(\w+)\"?(?: (?:选项|選項|[项項番번]))?(.*)",
    re.DOTALL,
)
_TRAILING_LABEL = compile_lazily(rf"(.+?) ?\((?:{_OPTION_WORD} ?)?(\w+)\)")
_NUMBER = compile_lazily(r"[-+]?\d+(?:\.\d+)?")
_NEGATION = (
    r"\b(?:not|no|neither|nor|unlike|nicht|kein\w*|weder|ni|pas|não|nem|non|niet|geen|noch|ani"
    r"|není|nejsou|ليست?|لا|غير)\b|n't|[不没沒非]|ない|ません|아니|아닙|않"
)
_IS_CORRECT = (
    rf" (?:(?:{COPULA}) (?:(?:{ARTICLE}) |l'|ال)?(?:{_OPTION_WORD} )?(?:{CORRECT}|answer)\b"
    r"|是?正[确確]|[がは]正[解し]|[이가] (?:정답|맞))(?!では|じゃ|이 아|지 않)"
)
_EXPLANATION_START = compile_lazily(
    r"[)\].:,;!]| ?\(| [-\u2013\u2014の]|\u2014|-(?= )| (?:because|since|as|weil|da|denn|porque"
    rf"|pues|ya que|car|parce|puisque|pois|perché|poiché|omdat|want|protože)\b"
    rf"| ?(?:因为|لأن)|{_IS_CORRECT}"
)
_EXCLUDED_LABELS = compile_lazily(
    r"(?<!if )(?:\b(?:not|neither|unlike|rather than|instead of|nicht|pas|não|non?|niet|nikoli|ليس)"
    r"|不是|而非) (?:option )?\(?\w\b\)?(?:(?:,| n?or| and) \(?\w\b\)?)*"
)
_SELECTION_CUE = (
    r"\b(?:maybe|perhaps|possibly|probably|actually|pick|choose|go with|so is|if not|it's|it is"
    r"|(?:could|might|may|should|must) (?:also )?be|vielleicht|eigentlich|peut-être|plutôt|talvez"
    r"|quizás?|tal vez|forse|misschien|možná|ربما)\b|也许|也許|可能是|应该是|其实是|选|아마|たぶん"
)
_ALSO = (
    r"\b(?:also|too|possible|either|equally|auch|también|aussi|também|anche|ook|také|أيضا)\b"
    r"|也|も|도\b"
)
_WRONG = (
    r"\b(?:wrong|incorr?e[ct]+[aeo]?s?|false|falsch\w*|fals[ao]|fau(?:x|sse)|errad[ao]|sbagliat[ao]"
    r"|errat[ao]|onjuist|fout|nesprávn\w+|špatn\w+|خاطئة?|خطأ)\b|错|錯|誤|間違|틀[린립렸]|오답"
)
_SELF_REJECTION = compile_lazily(
    rf"\W*+(?:Th(?:at|is) )?(?:(?:{COPULA}) |是|[は은는] ?)"
    rf"(?:{_WRONG}|(?:{_NEGATION}) ?(?:{CORRECT}|it\b|the answer\b))"
)
_ASKS_FOR_FALSE = compile_lazily(rf"{_WRONG}|\bexcept\b|{_NEGATION}", re.I)
_DENIAL = compile_lazily(f"{_WRONG}|{_NEGATION}", re.I)
_ENDORSEMENT = compile_lazily(rf"{HEDGE}|{_ALSO}|{_IS_CORRECT}|\b(?:could|might|may)\b", re.I)
_CONJUNCTION = r"\b(?:and|und|y|et|e|en|a|o|of|i)\b|[和与及と와과و]"
_LIST_SEPARATOR = compile_lazily(rf"[,;/]|{HEDGE}| and ")
_CLAUSE_END = compile_lazily(r"[.;!?\n]|(?<=\w\w),")
_ALTERNATIVE_START = compile_lazily(rf"\W*+(?:{HEDGE}|and\b|[A-Za-z0-9أبجد](?:\W*+$|,))")
_ENDORSED_LABEL = compile_lazily(rf"\b(\w++)\)?(?:{_IS_CORRECT}|(?<=\. \w)\W*+\Z)")
_SELECTION = compile_lazily(
    rf"(?:{_SELECTION_CUE}|^[^\w\n]*+(?:{HEDGE})),? ?", re.IGNORECASE | re.MULTILINE
)
_LABELS_AS_SUBJECT = compile_lazily(r"\b\w(?:, ?\w\b){1,25}+(?= \w)")
# Before a lowercase word, `A` and `I` are words.
_LABEL_CANDIDATE = compile_lazily(r"\b(?![AI] (?!or\b|and\b|is\b)[a-z])\w+\b(?!')")


@lru_cache(maxsize=4096)
def _strip_markup(text: str) -> str:
    if not text.isascii():
        text = _SCRIPT_BOUNDARY.sub(" ", normalize_answer(text).replace("**", ""))
    return " ".join(_MARKUP.sub("", text).split()).rstrip(".")


class OptionMatcher:
    def __init__(self, options: dict[str, str], question: str) -> None:
        self._question = question
        self._texts = {label: _strip_markup(text) for label, text in options.items()}
        self._labels = {label.casefold(): label for label in options}
        self._by_text = {text: label for label, text in self._texts.items()}
        self._by_folded_text: dict[str, str | None] = {}
        for text, label in self._by_text.items():  # `tt` matches neither `Tt` nor `TT`
            is_ambiguous = text.casefold() in self._by_folded_text
            self._by_folded_text[text.casefold()] = None if is_ambiguous else label

    def extract_selections(self, text: str) -> list[tuple[str, str | None]]:
        """Returns each final answer in `text`, with the label that it selects, if any."""
        answers = extract_stated_answers(text)
        if answers is None or len(answers) > _MAX_ANSWERS:
            return []
        selections = [(answer, self._match_answer(answer)) for answer in answers]
        revision = extract_revised_answer(text) if answers else ""
        if revision and (label := self._match_answer(revision)):
            selections.append((revision, label))
        # Prose after an earlier `Answer:` is reasoning, unless it names a label.
        selections = [pair for pair in selections[:-1] if not self._is_prose(*pair)] + selections[
            -1:
        ]
        if selections and not (
            self._is_prose(*selections[0]) and all(m.kind != "line" for m in find_markers(text))
        ):
            return selections
        text = strip_code_fence(text)
        unmarked = self._match_standalone_line(text) or (text, self._match_answer(text))
        return [unmarked] if unmarked[1] or not selections else selections

    def _is_prose(self, answer: str, label: str | None) -> bool:
        return (
            not label and is_sentence(answer) and not self._find_labels(_separate_scripts(answer))
        )

    def _find_labels(self, text: str) -> set[str]:
        return set(_LABEL_CANDIDATE.findall(text)) & self._texts.keys()

    def _match_text(self, answer: str) -> str | None:
        return self._by_text.get(answer) or self._by_folded_text.get(answer.casefold())

    def _split_label(self, answer: str) -> tuple[str | None, str]:
        """Returns the label that starts `answer`, and the remaining text."""
        if not (match := _LEADING_LABEL.fullmatch(answer)):
            return None, answer
        name, rest = match.groups()
        if name.isdigit() and re.match(r"[.,]\d", rest):
            return None, answer
        label = self._labels.get(name.casefold())
        return label or self._labels.get(_ARABIC_LABELS.get(name, "").lower()), rest

    def _match_answer(self, answer: str, allows_explanation: bool = True) -> str | None:
        if len(answer) > _MAX_ANSWER_LENGTH:
            return None
        answer = _strip_markup(answer)
        if answer not in self._by_text:
            answer = _strip_markup(_EMPHASIS.sub(r"\1", _CHECK_MARK.sub("", answer).strip()))
        text_label = self._match_text(answer)
        trailing = None if text_label else _TRAILING_LABEL.fullmatch(answer)
        if (
            trailing
            and trailing[2] in self._texts
            and self._is_option_text(trailing[2], trailing[1])
        ):
            return trailing[2]
        label, rest = self._split_label(answer)
        if not label:
            return text_label
        remainder = re.sub(r"^(?:[ ()\[\]:,\"]|[.-](?!\d))+", "", rest).rstrip(' ()[].:,-"')
        if not remainder or self._is_option_text(label, remainder):
            return label
        if text_label or not allows_explanation or not _EXPLANATION_START.match(rest):
            return text_label
        option_text = self._texts[label]
        if self._match_text(remainder) or all(map(_NUMBER.fullmatch, (remainder, option_text))):
            return None
        if option_text.casefold() not in self._labels:
            rest = rest.replace(option_text, "", 1)
        return None if self._is_hedged(label, _EXCLUDED_LABELS.sub("", rest)) else label

    def _is_option_text(self, label: str, text: str) -> bool:
        text, option_text = (part.strip(' ()[].:,"') for part in (text, self._texts[label]))
        if _NUMBER.fullmatch(text) and _NUMBER.fullmatch(option_text):
            return Decimal(text) == Decimal(option_text)
        return text == option_text or (
            text.casefold() == option_text.casefold() and text not in self._by_text
        )

    def _is_hedged(self, label: str, explanation: str) -> bool:
        """Returns whether the `explanation` on the line of `label` also offers another option."""
        if _DENIAL.search(explanation):
            explanation = _LABELS_AS_SUBJECT.sub("they", explanation)
        if _ALTERNATIVE_START.match(explanation) or self._is_retracted(label, explanation):
            return True
        last_item = _LIST_SEPARATOR.split(explanation)[-1].strip(" .()")
        if self._match_text(last_item) not in (None, label) and not _DENIAL.search(explanation):
            return True
        for clause in _CLAUSE_END.split(explanation):
            if self._find_labels(clause) - {label} and not _DENIAL.search(clause):
                words = re.findall(r"\w+", re.sub(_CONJUNCTION, " ", clause))
                is_list = all(word in self._texts or self._match_text(word) for word in words)
                if is_list or _ENDORSEMENT.search(clause):
                    return True
        return False

    def _is_retracted(self, label: str, explanation: str) -> bool:
        """Returns whether `explanation` rejects `label`, or selects another option."""
        if _SELF_REJECTION.match(explanation) and not _ASKS_FOR_FALSE.search(self._question):
            return True
        for match in _SELECTION.finditer(explanation):
            clause = _CLAUSE_END.split(explanation[match.end() : match.end() + 200])[0]
            other = self._split_label(clause)[0] if clause[:1] != "a" else None
            starts_text = any(
                re.match(rf"{re.escape(text)}(?!\w)", clause, re.IGNORECASE)
                for text, option_label in self._by_text.items()
                if option_label != label and clause[:1].casefold() == text[:1].casefold()
            )
            if (other not in (None, label) or starts_text) and not _DENIAL.search(clause):
                return True
        return False

    def _match_standalone_line(self, text: str) -> tuple[str, str] | None:
        """Matches a first or last line that is only an option, when other lines explain it."""
        lines = [line for line in (raw.strip("#> \t\r") for raw in text.split("\n")) if line]
        if len(lines) < 2:
            return None
        for line, others in ((lines[0], lines[1:]), (lines[-1], lines[-2::-1])):
            if label := self._match_answer(line, allows_explanation=False):
                return (line, label) if self._is_only_selection(label, line, others) else None
        return None

    def _is_only_selection(self, label: str, line: str, other_lines: list[str]) -> bool:
        if len(other_lines) > _MAX_LINES:
            return False
        # Such a line may be one item of a list of the options.
        is_item = len(_strip_markup(line).strip("()[]:")) > len(label)
        is_item &= label in (next(iter(self._texts)), next(reversed(self._texts)))
        for other_line in other_lines:
            if self._match_answer(other_line, allows_explanation=False) not in (None, label):
                return False
            item = re.match(r"\W{0,3}(\w+)[.):]", other_line) if is_item else None
            if item and item[1] in self._texts.keys() - {label} and not _DENIAL.search(other_line):
                return False
        explanation = _separate_scripts("\n".join(other_lines).replace("**", ""))
        endorsed = _ENDORSED_LABEL.findall(explanation.replace(" also ", " "))
        if set(endorsed) & self._texts.keys() - {label} and not _ASKS_FOR_FALSE.search(
            self._question
        ):
            return False
        return not self._is_retracted(label, explanation)


def _separate_scripts(text: str) -> str:
    """Inserts spaces between CJK and Latin characters, so that `\\b` finds the labels."""
    return text if text.isascii() else _SCRIPT_BOUNDARY.sub(" ", normalize_answer(text))
