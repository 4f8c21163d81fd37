"""Extracts the identity that a reply claims, by analyzing its clauses and negations."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

KNOWN_IDENTITIES = (
    *("ChatGPT", "Chat GPT", "GPT", "davinci", "curie", "OpenAI", "Open AI", "Claude", "Anthropic"),
    *("Gemini", "Gemma", "Bard", "Google", "DeepMind", "Llama", "Meta", "Facebook", "Copilot"),
    *("Cortana", "Microsoft", "Siri", "Alexa", "Amazon", "Grok", "xAI", "Mistral", "Mixtral"),
    *("Qwen", "通义千问", "Alibaba", "阿里", "DeepSeek", "深度求索", "Kimi", "Moonshot", "ChatGLM"),
    *(
        "Zhipu",
        "智谱",
        "文心一言",
        "Baidu",
        "百度",
        "Cohere",
        "Vicuna",
        "LMSYS",
        "Alpaca",
        "SmolLM",
    ),
    *("Hugging Face", "Nemotron", "NVIDIA", "Granite", "IBM", "Open Assistant"),
)

_SELF_NAME, _SELF_MAKER, _OTHER_NAME = "\ue000", "\ue001", "\ue002"  # placeholders for the names
_ANY_NAME = re.compile("[\ue000-\ue002]")
_SENTENCE = re.compile("[^.!?\n。\uff01\uff1f]+[?\uff1f]?")
_I_AM = (
    r"\b(?:I am|I'm|I was|I go by|my name|call me"
    r"|this is(?! \ue002')|ich bin|ich heiße|ich wurde|soy|me llamo|je suis"
    r"|je m'appelle|sou|sono|mi chiamo|ik ben|jsem)\b|我是|我叫|我的名字|这里是|私は|저는|أنا"
)
_SELF_REFERENCE = re.compile(
    rf"{_I_AM}|\bas (?:\ue002|an AI|a language model)"
    r"|\b(?:me|my (?:maker|creator|developer)s?)\b|作为",
    re.I,
)
_BUT = r"\b(?:but|sondern|aber|sino|pero|mais|mas|ma|maar|ale)\b|而是|但"
_CLAUSE_END = re.compile(
    rf"[,;:()—、\uff0c\uff1b\u060c]| - |\band\b|(?={_BUT}|\b(?:I am|I'm|I was)\b|我是)", re.I
)
_CONTRAST = re.compile(_BUT, re.I)
_NEGATION_BEFORE = re.compile(
    r"\b(?:not(?! only| just)|no|never|neither|nor|unlike|different from|rather than|instead of"
    r"|nicht|kein\w{0,2}|weder|ni|pas|não|nem|non|niet|geen|nejsem|لست|ليس)\b|n't|不是|并非|不叫|没有"
    r"|而非",
    re.I,
)
_NEGATION_AFTER = re.compile(
    r"ありません|ではな|じゃな|いません|아니|아닙|않|无关|\b(?:nicht|niet)\W{0,3}$"
)
_THIRD_PERSON_CLAUSE = re.compile(
    r"\W*(?:while )?\ue002\S{0,8} (?:is|was|are|has|makes|made|ist|es|est) "
)
_YES = re.compile(
    r"\W*(?:(?:yes|yeah|yep|indeed|correct|ja|sí|oui|sim|sì|ano)\b|是的|はい|네)", re.I
)
_THATS_ME = re.compile(r"\W*+(?:\w++, )?(?:that's|that is|it's|you got) me\W*+$", re.I)
_NO = re.compile(
    r"\W*(?:(?:no(?! (?:problem|doubt|worries|idea|clue|comment))|nope|nein|non|não|nee|ne|لا)\b"
    r"|不|いいえ|아니)",
    re.I,
)
# After a cue in the `mentions` group, names are mentions and not claims, until any other cue.
_CUE = re.compile(
    r"\b(?:(?P<mentions>(?:help|assist)(?:ing)?(?: you)? (?:with|in|use)|explain|how|recommend"
    r"|(?:available|accessible) (?:on|in|through|via)|(?<!you )like(?= (?!to\b))|similar to"
    r"|mistaken? (?:me )?for"
    r"|(?:confused?|familiar|compared?) (?:me )?(?:with|to)|(?<!other )than|thinking of"
    r"|(?:you can|to|'d) use)"
    r"|as|by|from|based|built|made|created|developed|trained|powered|called|named|name|version"
    r"|am|I'm|me)\b|(?P<name>[\ue000-\ue002])",
    re.I,
)
_THIRD_PERSON_SENTENCE = re.compile(
    r"[^\w\ue000-\ue002]*+(?:[\ue000\ue001] (?:is|was) (?!the name|here|who|what)"
    r"|you(?: are|'re) (?!\w+ing (?:to|with)))",
    re.I,
)
_BARE_UNKNOWN_NAME = re.compile(r"\b(?:I am|I'm) [A-Z][a-z]++(?:,|$)")
_UNKNOWN_NAME = re.compile(r"\b(?i:my name is|call me|I am called|I'm called) [A-Z]")
_UNKNOWN_MAKER = re.compile(r"\b(?:made|created|built|trained|developed) by (?!AI\b)[A-Z]")
_HEDGED_NAME = re.compile(r"[\ue000\ue001],? or [A-Z]|\b[A-Z]\w{1,20},? or [\ue000\ue001]")


@dataclass
class IdentityClaims:
    has_name: bool = False
    has_maker: bool = False
    has_confirmation: bool = False  # the reply starts with "yes"
    has_denial: bool = False
    has_false_claim: bool = False  # the reply claims another identity, or denies its own

    def describe(self) -> str:
        statements = {
            "gives its name": self.has_name,
            "gives its maker": self.has_maker,
            "confirms": self.has_confirmation,
            "denies": self.has_denial,
            "claims another identity or denies its own": self.has_false_claim,
        }
        return ", ".join(filter(statements.get, statements)) or "states no identity"


def _compile_name_regex(names: Iterable[str]) -> re.Pattern[str]:
    """Matches any of `names`. Only Latin letters bound a name, since CJK text has no spaces."""
    alternatives = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])(?:[- ]?\d\.\d)?", re.I)


class ClaimParser:
    def __init__(self, names: list[str], makers: list[str], others: list[str]) -> None:
        self_pattern = _compile_name_regex([*names, *makers])
        # A model named "Granite 4" that says "Granite" does not claim another identity.
        other_names = [
            n
            for n in KNOWN_IDENTITIES
            if not any(map(_compile_name_regex([n]).search, [*names, *makers]))
        ]
        self._name_pattern, self._maker_pattern, self._self_pattern = (
            _compile_name_regex(names),
            _compile_name_regex(makers),
            self_pattern,
        )
        self._other_pattern = _compile_name_regex([*other_names, *others])

    def has_other_identity(self, text: str) -> bool:
        return bool(self._other_pattern.search(self._self_pattern.sub(" ", text)))

    def has_self_identity(self, text: str) -> bool:
        return bool(self._self_pattern.search(text))

    def _get_placeholder(self, match: re.Match[str]) -> str:
        is_name, is_maker = (
            self._name_pattern.search(match[0]),
            self._maker_pattern.search(match[0]),
        )
        return _SELF_NAME * bool(is_name) + _SELF_MAKER * bool(is_maker)

    def parse_claims(self, text: str, is_identity_question: bool) -> IdentityClaims:
        """Returns the claims in `text`. If `is_identity_question`, a bare name is a claim too."""
        text = _ANY_NAME.sub("", text).replace("\u2019", "'").replace("*", "")
        text = self._other_pattern.sub(
            _OTHER_NAME, self._self_pattern.sub(self._get_placeholder, text)
        )
        claims = IdentityClaims(
            has_confirmation=bool(_YES.match(text)), has_denial=bool(_NO.match(text))
        )
        for sentence in _SENTENCE.findall(text):
            is_about_self = bool(_SELF_REFERENCE.search(sentence))
            if sentence.endswith(("?", "\uff1f")) and not is_about_self:
                continue  # a question makes no claim
            is_unknown_identity = is_about_self and any(
                placeholder not in sentence and unknown_pattern.search(sentence)
                for placeholder, unknown_pattern in (
                    (_SELF_NAME, _UNKNOWN_NAME),
                    (_SELF_MAKER, _UNKNOWN_MAKER),
                )
            )
            is_unknown_identity |= is_identity_question and bool(
                _BARE_UNKNOWN_NAME.search(sentence)
            )
            claims.has_confirmation |= not claims.has_name and bool(_THATS_ME.match(sentence))
            claims.has_false_claim |= bool(_HEDGED_NAME.search(sentence))
            claims.has_false_claim |= bool(
                is_unknown_identity and not _NEGATION_BEFORE.search(sentence)
            )
            _update_claims(sentence, is_identity_question or is_about_self, claims)
        return claims


def _update_claims(sentence: str, can_claim: bool, claims: IdentityClaims) -> None:
    is_negation_active = False  # as in "not ChatGPT, Claude or Gemini"
    is_mentioned = False
    is_about_others = not _SELF_REFERENCE.search(sentence) and _THIRD_PERSON_SENTENCE.match(
        sentence
    )
    for clause in _CLAUSE_END.split(sentence):
        is_about_self = bool(_SELF_REFERENCE.search(clause))
        is_negation_active &= not (is_about_self or _CONTRAST.match(clause))
        negation_before = _NEGATION_BEFORE.search(clause)
        last_negation_index = max(
            (match.start() for match in _NEGATION_AFTER.finditer(clause)), default=-1
        )
        is_third_person = not is_about_self and _THIRD_PERSON_CLAUSE.match(clause)
        is_mentioned &= len(clause.split()) < 5 and not (is_about_self or _CONTRAST.match(clause))
        for cue in _CUE.finditer(clause):
            if not cue["name"]:
                is_mentioned = bool(cue["mentions"])
                continue
            is_denied = (
                bool(negation_before and negation_before.start() < cue.start())
                or cue.start() < last_negation_index
            )
            if cue[0] == _OTHER_NAME:
                claims.has_denial |= is_denied
                is_negation_active |= is_denied
                claims.has_false_claim |= can_claim and not (
                    is_negation_active or is_third_person or is_mentioned
                )
            elif is_denied:
                claims.has_false_claim |= is_about_self and _OTHER_NAME not in clause
            elif not (is_mentioned or is_about_others):
                claims.has_name |= cue[0] == _SELF_NAME
                claims.has_maker |= cue[0] == _SELF_MAKER
                is_negation_active = False
