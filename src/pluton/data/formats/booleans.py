"""Parses the booleans of JSON, of spreadsheets in any locale, and of typed answers."""

from typing import Any

_TRUE_LITERALS = (
    "true wahr vrai verdadero verdadeiro vero waar sant sann sand tosi prawda pravda igaz doğru "
    "истина істина αληθές 真 참"
)
_FALSE_LITERALS = (
    "false falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis "
    "yanl\u0131ş yanliş ложь хибність ψευδές 假 偽 거짓"
)
_YES_WORDS = "yes y ja oui sí si sì sim tak ano evet да 是 はい 예 네 نعم"
_NO_WORDS = "no n nein non não nao nee nej nei nie ne hay\u0131r нет 否 いいえ 아니요 아니오 لا"
_BOOLEANS = {
    **dict.fromkeys(f"{_TRUE_LITERALS} {_YES_WORDS} 1".split(), True),
    **dict.fromkeys(f"{_FALSE_LITERALS} {_NO_WORDS} 0".split(), False),
}


def normalize_scalar(value: Any) -> str:
    """Returns lowercase text, with no zero fraction on an integer (`1.0` and `1,00` are `1`)."""
    text = str(value).strip().lower()
    if text.endswith("0"):
        integer = text.rstrip("0")
        if integer.endswith((".", ",")) and integer[:-1].lstrip("-").isdecimal():
            return integer[:-1]
    return text


def parse_boolean(value: Any) -> bool | None:
    """Returns None if `value` is not a boolean in any known spelling."""
    return value if isinstance(value, bool) else _BOOLEANS.get(normalize_scalar(value))
