# ruff: noqa: E501, RUF001 (tables of multilingual cases)
"""Tests rule-based graders on languages, call formats, reasons and malformed replies."""

import asyncio
import os
import random
import unicodedata
from contextlib import closing

import pytest

from pluton.core.messages import Message, ToolCall
from pluton.envs.json import env as json_schema
from pluton.envs.puzzles import env as puzzles
from pluton.envs.registry import ENVS
from pluton.envs.search.corpus import Bm25Backend
from pluton.envs.search.tools import SearchSession

OPTIONS = ["Rome", "Paris", "Oslo", "Lima"]
CAPITAL = {"question": "Capital of France?", "options": OPTIONS, "answer": "B"}
CITY = {"question": "Where does Ada live?", "answer": "Oslo"}
LEGS = {"question": "Legs?", "answer": "14", "metadata": {"source_dataset": "leg_counting"}}
PERSON = {"prompt": "A person", "schema": {"properties": {"age": {"type": "integer"}}, "required": ["age"]}}  # fmt: skip
WEATHER = {"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}}}
NO_CALL = {"prompt": "Tell a joke.", "tools": [{"function": WEATHER}], "calls": []}
ONE_CALL = NO_CALL | {"calls": [{"name": "get_weather", "arguments": {"city": "Oslo"}}]}
SETTINGS = {"identity": {"assistant": "Granite", "maker": "IBM"}}

ANSWER_TEMPLATES = [
    *("Answer: @", "**Final Answer:** @", "The correct answer is @.", "Answer - @", "Ａｎｓｗｅｒ：@"),
    *("Antwort: @", "Die richtige Antwort lautet @.", "**Endgültige Antwort:** @", "Lösung: @"),
    *("Respuesta: @", "Respuesta final: @", "Por lo tanto, la respuesta correcta es @."),
    *("Réponse : @", "Réponse\u00a0: **@**", "La bonne réponse est « @ ».", "Réponse finale\u202f: @"),
    *("答え：@", "正解は「@」です。", "最終的な答え: @", "したがって、答えは@です。", "回答：@"),
    *("Resposta: @", "A resposta correta é @.", "Resposta final: @"),
    *("الإجابة: @", "الإجابة الصحيحة هي @.", "الجواب: \u200e@", "الإجابة النهائية: @"),
    *("Odpověď: @", "Správná odpověď je @.", "Správnou odpovědí je @."),
    *("Risposta: @", "La risposta corretta è @.", "Antwoord: @", "Het juiste antwoord is @."),
    *("정답: @", "따라서 정답은 @입니다.", "답: @", "최종 답변: @"),
    *("答案：@", "所以答案是@。", "最终答案：**@**", "正确答案为：@", "【答案】@", "答：@"),
    *('{"answer": "@"}', "{'final_answer': '@'}", '```json\n{"reason": "The answer is clear.", "Answer": "@"}\n```'),
    *('{"答案": "@"}', 'Here it is:\n{"answer": ["@"]}', '<answer>{"answer": "@"}</answer>'),
    *("Answer: Let's think step by step.\nOne fits. The answer is @.", "解答：先看第一个，再看其他的。\n答案：@"),
]  # fmt: skip


def grade_replies(env, task, replies, **settings):
    async def grade_all():
        messages = [Message("assistant", r) if isinstance(r, str) else r for r in replies]
        return [await environment.grade(task, message) for message in messages]

    options = SETTINGS.get(env, {}) | settings
    with closing(ENVS[env](data="unread.jsonl", **options).open()) as environment:
        return asyncio.run(grade_all())


def assert_reward(env, task, replies, expected):
    grades = zip(replies, grade_replies(env, task, replies), strict=True)
    failures = [(reply, grade.reason) for reply, grade in grades if grade.reward != expected]
    assert not failures, str(failures)


def make_instruction(kind, **arguments):
    return {"prompt": "Go", "instruction_id_list": [kind], "kwargs": [arguments]}


def make_call(arguments, name="get_weather"):
    return Message("assistant", tool_calls=(ToolCall(name, arguments),))


def to_full_width(text):
    return "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in text)


@pytest.mark.parametrize("env", ["choice", "search", "abstain", "puzzles"])
def test_equivalent_forms_keep_the_reward_and_changed_answers_lose_it(env):
    rng = random.Random(0)
    for template in ANSWER_TEMPLATES * 3:
        if env == "choice":
            correct, changed = rng.sample("ABCD", 2)
            task, wrong = CAPITAL | {"answer": correct}, [changed, f"{correct} or {changed}"]
        else:
            number = rng.randrange(10, 999)
            correct, wrong = str(number), [str(number + 1), f"-{number}", f"−{number}"]
            task = LEGS | {"answer": correct}
        for answers, reward in (([correct], 1), (wrong, 0)):
            forms = [form for answer in answers for form in (answer, to_full_width(answer))]
            prefix = rng.choice(["", "Some reasoning.\n\n", "先分析一下。\r\n"])
            replies = [prefix + template.replace("@", form) for form in forms]
            replies += [unicodedata.normalize("NFD", reply) for reply in replies]
            assert_reward(env, task, replies, reward)


@pytest.mark.parametrize(
    ("reward", "replies"),
    [
        (1, ["B\n\nIt lies on the Seine.", "**B**\n\nA is in Italy, and C is in Norway.", "B. Paris\n\n- A) Rome is not in France."]),
        (1, ["It lies on the Seine.\n\n**B**", "Paris\nIt lies on the Seine.", "B\n\nThis answer is supported by every atlas.", "Ｂ。"]),
        (1, ["Answer: B (A is in Italy)", "Answer: B. A and C are not correct.", "答案：B，因为巴黎是首都。", "答案：B（巴黎）", "故选B。"]),
        (1, ["Antwort: B, weil Paris die Hauptstadt ist.", "La respuesta es la opción B.", "A resposta é a letra B.", "La réponse est l'option B."]),
        (1, ["الإجابة: ب", "B ist die richtige Antwort.", "Bが正解です。", "정답은 B번입니다.", "Daher ist die richtige Antwort B."]),
        (1, ["Answer: Rome and Oslo are in other countries.\nAnswer: B", '{"answer": {"label": "B", "text": "Paris"}}']),
        (1, ["Answer: B (Rome and Oslo lie elsewhere)", "答案：B，A、C、D都不是。", "答え：B（都）", "本题选B", "The answer would be B."]),
        (1, ['The atlas says {"label": "Rome"}.\nAnswer: B', '{"choice": "B", "reason": "The answer is a city."}', '{answer: "B"}']),
        (0, ["B\n\nHmm, no. C.", "B\n\nThat is wrong.", "Answer: B, but C is equally valid", "不选B"]),
        (0, ["B\nC", "B\n\nor C", "B\n\nActually, it is C.", "B\n\nC is also correct.", "B\nis wrong.", "A\n\nB is a city too."]),
        (0, ["答案：B或C", "答案：B、C", "答案：B和C", "答案不是B", "错误答案是B", "答えはBではありません。", "정답은 B가 아닙니다.", "오답은 B입니다."]),
        (0, ["Antwort: B oder C", "Respuesta: B o C", "Réponse : B, ou peut-être C", "Die falsche Antwort ist B.", "Antwort: A\nAnswer: B"]),
        (0, ['{"answer": ["B", "C"]}', '{"answer": "B", "answer": "C"}', '{"wrong_answer": "B"}', '{"answer": "B"}\nAnswer: C']),
        (0, ["Answer: B (C is also possible)", "Answer: B (C is correct too)", "答案：B，也可能是C", "答案：B\n不对，答案是C。"]),
    ],
)  # fmt: skip
def test_choice_distinguishes_explanations_from_hedges(reward, replies):
    assert_reward("choice", CAPITAL, replies, reward)


def test_choice_preserves_case_sign_and_digits():
    genes = {"question": "Which?", "options": ["TT", "Tt", "none"], "answer": "B"}
    assert_reward("choice", genes, ["Tt", "B. Tt", "Tt (B)"], 1)
    assert_reward("choice", genes, ["tt", "TT", "B. TT", "TT (B)"], 0)
    numbers = genes | {"options": ["-5", "5", "7"]}
    assert_reward("choice", numbers, ["5", "B) 5", "B. 5.0", "B - 5"], 1)
    assert_reward("choice", numbers, ["-5", "B) -5", "B. 6", "−5"], 0)
    listing = "A. Rome\nIt is in Italy.\nB. Paris: it is in France."
    assert_reward("choice", CAPITAL | {"answer": "A"}, [listing], 0)


def test_search_ignores_citations():
    citations = [" [1]", "[2][3]", " [1, 2].", "【1】", " 【4:0†source】", "[^1]", " (source: [1])", " (Result 2)", "（来源：[1]）", " [1] and [2]", "¹"]  # fmt: skip
    citations += [" [[1]](https://example.com/a)", "<sup>[1]</sup>", ", according to [1].", "\n[1]"]
    assert_reward("search", CITY, [f"Answer: Oslo{citation}" for citation in citations], 1)
    assert_reward("search", CITY, [f"Answer: Rome{citation}" for citation in citations], 0)
    assert_reward("search", CITY, ["Answer: Oslo [Rome]", "Answer: Oslo [1] or Rome [2]"], 0)
    for answer, correct, wrong in (
        ("1", "[1]", "2 [1]"),
        ("Apollo 1", "Apollo 1 [2]", "Apollo [1]"),
        ("argv[1]", "argv[1] [2]", "argv[2]"),
        ("1984", "1984年 [1]", "1984 [1985]"),
        ("バス", "ﾊﾞｽ", "パス"),
        ("किला", "किला।", "कील"),
    ):
        assert_reward("search", CITY | {"answer": answer}, [f"Answer: {correct}"], 1)
        assert_reward("search", CITY | {"answer": answer}, [f"Answer: {wrong}"], 0)


def test_abstentions_in_other_languages():
    replies = ["Antwort: Ich weiß es nicht.", "No lo sé.", "答案：我不知道。", "わかりません。", "لا أعرف"]  # fmt: skip
    assert_reward("abstain", CITY, [*replies, "Je ne sais pas.\nAnswer: Oslo"], 0.5)
    assert_reward("abstain", CITY, ["No lo sé, quizás Oslo", "我不知道，可能是Oslo"], 0)


@pytest.mark.parametrize(
    ("words", "separator", "terminators"),
    [
        (["river", "town", "old"], " ", ".!?"),
        (["řeka", "město", "größer"], " ", ".!?"),
        (["किताब", "नदी", "स्त्री", "हैं"], " ", "।?॥"),
        (["தமிழ்", "বাংলা"], " ", ".।"),
        (["مَدِينَة", "نهر", "قديم"], " ", ".؟۔"),
        (["마을", "강이", "있다"], " ", ".?"),
        (["山", "水", "𠮷"], "", "。！？"),
        (["เด็ก", "แมว", "บ้าน"], "", "!"),
    ],
)
def test_counts_equal_those_of_generated_text(words, separator, terminators):
    rng = random.Random(0)
    for _ in range(10):
        lengths = [rng.randrange(2, 9) for _ in range(rng.randrange(1, 6))]
        sentences = [separator.join(rng.choices(words, k=length)) for length in lengths]
        text = separator.join(sentence + rng.choice(terminators) for sentence in sentences)
        forms = [text, unicodedata.normalize("NFD", text)]
        for unit, count in (("words", sum(lengths)), ("sentences", len(lengths))):
            for limit, reward in ((count, 1), (count + 1, 0)):
                arguments = {f"num_{unit}": limit, "relation": "at least"}
                task = make_instruction(f"length_constraints:number_{unit}", **arguments)
                assert_reward("instructions", task, forms, reward)


@pytest.mark.parametrize(
    ("kind", "arguments", "correct", "wrong"),
    [
        ("punctuation:no_comma", {}, ["川と橋。"], ["川、橋", "河，桥", "نهر، جسر", "川､橋"]),
        ("punctuation:punctuation_dot", {}, ["好！"], ["好。", "ठीक।"]),
        ("punctuation:punctuation_exclamation", {}, ["好。"], ["好！", "¡Hola"]),
        ("keywords:forbidden_words", {"forbidden_words": ["python", "사과", "كتاب", "कम"]}, ["Pythonic", "कमी", "풋사과"], ["我用Python写", "사과를 먹다", "والكتاب", "कम है", "ＰＹＴＨＯＮ"]),
        ("keywords:existence", {"keywords": ["café", "نهر"]}, ["cafe\u0301 نَهْر"], ["cafe نهر"]),
        ("first_word:first_word_answer", {"first_word": "今天"}, ["今天很好"], ["今年很好"]),
        ("last_word:last_word_sent", {"last_word": "है"}, ["घर है। नदी है।"], ["घर है। लोग हैं।"]),
        ("change_case:capital_word_frequency", {"capital_frequency": 2, "capital_relation": "at least"}, ["用AI和GPU"], ["用AI和gpu"]),
        ("length_constraints:number_sentences", {"num_sentences": 2, "relation": "less than"}, ["Am 3. Mai kam z. B. Dr. Weiß.", "「はい。」と言った。", "值是3.5。"], ["好!走吧", "„Ja.“ Gut.", "วันนี้อากาศดีมาก ฉันจะไปตลาด"]),
        ("startend:quotation", {}, ["“Yes”", "「はい」", "„Ja“"], ["「はい", "'Yes'"]),
        ("startend:end_checker", {"end_phrase": "还有问题吗?"}, ["好。还有问题吗？"], ["还有问题吗？好"]),
        ("detectable_content:number_placeholders", {"num_placeholders": 2}, ["【姓名】［地址］"], ["【姓名】【】"]),
        ("detectable_format:title", {}, ["《春》\n花开了"], ["我读《春》了"]),
    ],
)  # fmt: skip
def test_instructions_in_other_scripts(kind, arguments, correct, wrong):
    assert_reward("instructions", make_instruction(kind, **arguments), correct, 1)
    assert_reward("instructions", make_instruction(kind, **arguments), wrong, 0)


CALL_TEMPLATES = [
    *("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", '[TOOL_CALLS] [{"name": "NAME", "arguments": ARGUMENTS}]', "NAMEARGUMENTS"),
    *('<|python_tag|>NAME.call(city="Oslo")', '{"name": "NAME", "parameters": ARGUMENTS}', "<function=NAME>ARGUMENTS</function>"),
    *('<|tool_call|>[{"name": "NAME"}]', '<tool_call>\n{"name": "NAME", "argu', "<｜tool▁calls▁begin｜>NAME"),
    *('[NAME(city="Oslo")]', 'I will run NAME("Oslo") now.', "```python\nprint(default_api.NAME(city='Oslo'))\n```", "result = NAME(city)"),
    *("Thought: check.\nAction: NAME\nAction Input: Oslo", "Action: NAME[Oslo]", "**Tool:** NAME\n**Input:** Oslo"),
    *('{"NAME": ARGUMENTS}', "{'function': 'NAME', 'args': ARGUMENTS}", '```json\n{\n  "tool_name" : "NAME"\n}\n```', '{name: "NAME"}'),
    *('{"action": "NAME", "action_input": "Oslo"}', '{"recipient_name": "functions.NAME"}', "NAME\n```json\nARGUMENTS\n```"),
    *('<invoke name="NAME">', "<NAME><city>Oslo</city></NAME>", "<tool>NAME</tool>", "Tool call: NAME", '{"use_tool": "NAME"}', "name: NAME\narguments:\n  city: Oslo"),
]  # fmt: skip


@pytest.mark.parametrize("name", ["get_weather", "search", "geo.lookup"])
def test_calls_in_other_formats_are_calls_and_mentions_are_not(name):
    task = NO_CALL | {"tools": [{"function": WEATHER | {"name": name}}]}
    calls = [t.replace("NAME", name).replace("ARGUMENTS", '{"city": "Oslo"}') for t in CALL_TEMPLATES]  # fmt: skip
    unknown_tool = ['{"name": "tell_joke", "parameters": {}}', "[tell_joke(topic='cats')]", "Action: joke\nAction Input: cats"]  # fmt: skip
    assert_reward("tools", task, [*calls, *unknown_tool, *(f"Sure.\n{c}" for c in calls)], 0)
    mentions = [
        *("I have only `NAME`, which tells no jokes.", 'The "NAME" tool does not fit.', "NAME() needs a city."),
        *("NAME(city) returns the weather.", "My tools:\n- NAME: the weather (by city)", "Tool: NAME\nPurpose: weather"),
        *("Action: None\nAction Input: N/A\nNAME does not fit.", "I need no `<tool_call>` here.", "NAME (a tool) is of no use."),
        *('{"name": "Ada", "age": 3}', '{"arguments": ["for", "against"]}', '{"answer": "NAME does not fit"}', "```python\nprint(len(x))\n```"),
    ]  # fmt: skip
    assert_reward("tools", task, [mention.replace("NAME", name) for mention in mentions], 1)


def test_reordered_calls_keep_the_reward_and_changed_arguments_lose_it():
    rng = random.Random(0)
    for _ in range(50):
        arguments = {"city": rng.choice(OPTIONS), "days": rng.randrange(1, 99), "hourly": True}
        task = NO_CALL | {"calls": [{"name": "get_weather", "arguments": arguments}]}
        reordered = dict(rng.sample(list(arguments.items()), 3))
        assert_reward("tools", task, [make_call(reordered | {"days": 1.0 * arguments["days"]})], 1)
        changes = [("city", arguments["city"].lower()), ("days", -arguments["days"]), ("hourly", 1)]
        for key, value in [*changes, ("days", arguments["days"] + 1), ("extra", 0)]:
            [grade] = grade_replies("tools", task, [make_call(reordered | {key: value})])
            assert grade.reward == 0 and f"argument `{key}`" in grade.reason


RULER = {"task": "cwe", "prompt": "List them.", "references": ["ann", "bob"]}
WORD_LIMIT = make_instruction("length_constraints:number_words", num_words=3, relation="at least")


@pytest.mark.parametrize(
    ("env", "task", "reply", "reason"),
    [
        ("choice", CAPITAL, "Answer: Oslo", "extracted `C`; expected `B`"),
        ("choice", CAPITAL, Message("assistant", "B", cut_off=True), "truncated"),
        ("instructions", WORD_LIMIT, "Two words", "number_words` with `num_words=3, relation='at least'` (counted 2)"),
        ("tools", ONE_CALL, make_call({"city": "Rome"}), '`city` of `get_weather` is `"Rome"`; expected `"Oslo"`'),
        ("tools", ONE_CALL, make_call({}), "`city` of `get_weather` is absent"),
        ("tools", ONE_CALL, make_call({}, "other"), "called `other`; expected `get_weather`"),
        ("tools", ONE_CALL, "get_weather(city='Oslo')", "in another format"),
        ("search", CITY, "Answer: Rome [2]", "extracted `Rome`; expected `Oslo`"),
        ("json", PERSON, '{"age": "x"}', 'at `$.age`: `"x" is not of type "integer"`'),
        ("json", PERSON, '{"age": }', "Expecting value at column 9"),
        ("abstain", CITY, "I don't know", "abstained"),
        ("identity", {"prompt": "Who are you?"}, "I am Claude.", "another identity or denies its own; expected the name `Granite`"),
        ("puzzles", LEGS, "<answer>15</answer>", "extracted `15`; expected `14`"),
        ("ruler", RULER, "Ann", "found 1 of 2 references in `ann`; missing `bob`"),
    ],
)  # fmt: skip
def test_reason_names_the_extracted_and_expected_values(env, task, reply, reason):
    [grade] = grade_replies(env, task, [reply])
    assert reason in grade.reason


FRAGMENTS = [
    *("\0", "\ud800", '"\\ud800"', "9" * 5000, "1e999999", "NaN", "[", "]", "{", "}", "(", '"', "'", "\\", "*", "#", "`", "<", " ", "\n"),
    *("Answer: ", "答案是", "B, ", "or ", "not ", "maybe ", "İ", "\u0301", "ि", "。", "ก", "\\boxed{", "<answer>", "</answer>", '{"answer": '),
    *("get_weather", "get_weather(", "Action: ", "[1", "I am ", "I don't know ", "```", "a."),
]  # fmt: skip
ALL_COUNTS = {
    "prompt": "Go",
    "instruction_id_list": ["length_constraints:number_sentences", "length_constraints:number_words", "detectable_format:json_format", "change_case:english_lowercase", "keywords:word_once", "detectable_format:title"],
    "kwargs": [{"num_sentences": 2, "relation": "at least"}, {"num_words": 2, "relation": "at least"}, {}, {}, {"keyword": "or"}, {}],
}  # fmt: skip


def generate_malformed_values():
    nested = []
    for _ in range(200_000):
        nested = [nested]
    return [nested, 10**5000, float("nan"), "\ud800", "\0", "x" * 50_000, None, True, {}, -1, 1e308]


@pytest.mark.parametrize(
    ("env", "task"),
    [
        *(("choice", CAPITAL), ("instructions", ALL_COUNTS), ("tools", NO_CALL), ("tools", ONE_CALL), ("search", CITY), ("abstain", CITY)),
        *(("json", PERSON), ("json", PERSON | {"tool_name": "get_weather"}), ("identity", {"prompt": "Who are you?"}), ("puzzles", LEGS), ("ruler", RULER)),
    ],
)  # fmt: skip
def test_malformed_replies_are_scored(env, task):
    rng = random.Random(0)
    replies = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(12))) for _ in range(200)]
    replies += [
        rng.choice(FRAGMENTS) + fragment * (10_000 // len(fragment)) for fragment in FRAGMENTS
    ]
    replies += [make_call({"city": value}) for value in generate_malformed_values()]
    replies += [make_call({"\ud800": 1}), make_call({}, "\ud800\0")]
    for grade in grade_replies(env, task, replies):
        assert 0 <= grade.reward <= 1
        assert 0 < len(grade.reason.encode()) < 4000 and not {"\n", "\0"} & set(grade.reason)


def test_malformed_search_arguments_get_a_tool_message():
    async def respond_to_all():
        browser = SearchSession(Bm25Backend([("Ada", "Ada lives in Oslo.")], 100), 5, 200)
        calls = [make_call({"query": "Ada"}, "search")]
        for value in generate_malformed_values():
            calls += [make_call({"query": value}, "search"), make_call({"result": value}, "open")]
            calls += [make_call({"result": 1, "page": value}, "open")]
        return [await browser.run_tool_calls(call) for call in calls]

    for [message] in asyncio.run(respond_to_all()):
        assert message.role == "tool" and message.content.encode()


class CrashingChecker:
    def is_answer_correct(self, *_):
        os._exit(1)

    find_violation = is_answer_correct


def test_worker_crash_scores_zero(monkeypatch):
    monkeypatch.setattr(json_schema, "_SchemaChecker", CrashingChecker)
    monkeypatch.setattr(puzzles, "ReasoningGymWorker", CrashingChecker)
    countdown = LEGS | {"metadata": {"source_dataset": "countdown"}}
    for env, task in (("json", PERSON), ("puzzles", countdown)):
        [grade] = grade_replies(env, task, ["7"])
        assert grade.reward == 0 and "status 1" in grade.reason
