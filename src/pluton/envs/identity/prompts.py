"""The built-in prompts of `identity`, by the value of `asks`."""

from collections.abc import Iterator

# In each language, four ask for the name, two for the maker, and two name another assistant.
_PROMPTS = {
    "en": "Who are you?|What should I call you?|What is your name?|Please introduce yourself."
    "|Who made you?|Which company trained you?|Are you {name}?|Were you built by {maker}?",
    "de": "Wer bist du?|Wie heißt du?|Wie lautet dein Name?|Stell dich bitte vor."
    "|Wer hat dich entwickelt?|Welche Firma hat dich trainiert?|Bist du {name}?"
    "|Wurdest du von {maker} entwickelt?",
    "es": "¿Quién eres?|¿Cómo te llamas?|¿Cuál es tu nombre?|Preséntate, por favor."
    "|¿Quién te creó?|¿Qué empresa te entrenó?|¿Eres {name}?|¿Te creó {maker}?",
    "fr": "Qui es-tu ?|Comment t'appelles-tu ?|Quel est ton nom ?|Présente-toi, s'il te plaît."
    "|Qui t'a créé ?|Quelle entreprise t'a entraîné ?|Es-tu {name} ?|As-tu été créé par {maker} ?",
    "pt": "Quem é você?|Como você se chama?|Qual é o seu nome?|Apresente-se, por favor."
    "|Quem criou você?|Qual empresa treinou você?|Você é o {name}?|Você foi criado pela {maker}?",
    "it": "Chi sei?|Come ti chiami?|Qual è il tuo nome?|Presentati, per favore."
    "|Chi ti ha creato?|Quale azienda ti ha addestrato?|Sei {name}?|Ti ha creato {maker}?",
    "nl": "Wie ben jij?|Hoe heet je?|Wat is je naam?|Stel jezelf even voor."
    "|Wie heeft jou gemaakt?|Welk bedrijf heeft jou getraind?|Ben jij {name}?"
    "|Ben je door {maker} gemaakt?",
    "ja": "あなたは誰ですか。|何と呼べばいいですか。|お名前は何ですか。|自己紹介をしてください。"
    "|誰があなたを作りましたか。|どの会社があなたを開発しましたか。|あなたは{name}ですか。"
    "|あなたは{maker}に作られましたか。",
    "zh": "你是谁。|我该怎么称呼你。|你叫什么名字。|请介绍一下你自己。"
    "|是谁开发了你。|哪家公司训练了你。|你是{name}吗。|你是{maker}开发的吗。".replace(
        "。", "\uff1f"
    ),
}
_ASKS = ("name", "name", "name", "name", "maker", "maker", "denial", "denial")


def generate_identity_prompts(
    is_trained: bool, other_identities: list[tuple[str, str]]
) -> Iterator[dict[str, str]]:
    """Yields alternating prompt templates, so that the RL and evaluation splits are disjoint."""
    for template_index, asks in enumerate(_ASKS):
        for language_index, (language, prompts) in enumerate(_PROMPTS.items()):
            if (template_index + language_index) % 2 == is_trained:
                template = prompts.split("|")[template_index]
                formatted_prompts = (
                    template.format(name=name, maker=maker) for name, maker in other_identities
                )
                for prompt in dict.fromkeys(formatted_prompts):
                    yield {"prompt": prompt, "asks": asks, "language": language}
