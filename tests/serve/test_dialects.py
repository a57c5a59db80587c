"""Calls and reasoning in each format: reading them, enforcing them, and prompting for them."""

import json
import random

import jsonschema
import numpy as np
import pytest
from generation import tiny
from serve import samples
from serve.samples import CALLS, SAMPLES, TOOLS

from lazulite.formats import read_checkpoint
from lazulite.text.dialects import Dialect, Expected, Reader, reply_grammar, write_prompt
from lazulite.text.loading import open_tokenizer
from lazulite.text.masks import GrammarMask
from lazulite.text.tokenizer import Detokenizer

SCHEMAS = {function["name"]: function["parameters"] for function in samples.FUNCTIONS}
OPTIONAL = Expected(SCHEMAS)
HERMES, XML, LLAMA = list(SAMPLES)[:3]
THINK = ("<think>", "</think>")


@pytest.fixture(scope="module")
def dialect_of(tmp_path_factory):
    made = {}

    def dialect(name, special=True):
        if (name, special) not in made:
            signs, markers, *_ = SAMPLES[name]
            template = f"{{# {signs} </think> #}}{tiny.TEMPLATE}"
            folder = tmp_path_factory.mktemp("dialect")
            tokenizer = samples.tokenizer_with(folder, template, (*markers, *THINK), special)
            made[name, special] = Dialect(tokenizer)
        return made[name, special]

    return dialect


def read(dialect, reply, expected=OPTIONAL, stage="open", eager=False):
    """The reasoning, the text and the calls of a reply, which is text or tokens."""
    tokens = dialect.tokenizer.encode(reply, False) if isinstance(reply, str) else reply
    reader, detokenizer = (
        Reader(dialect, stage, expected, eager=eager),
        Detokenizer(dialect.tokenizer),
    )
    deltas = [delta for token in tokens for delta in reader.add(detokenizer.add(token), token)]
    said, calls = {"reasoning": "", "text": ""}, []
    for kind, text in deltas + reader.finish():
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            said[kind] += text
    return *said.values(), [(name, json.loads(arguments)) for name, arguments in calls]


def mask_of(dialect, expected, stage="open"):
    return GrammarMask(dialect.tokenizer, reply_grammar(dialect, stage, expected))


def allowed(mask):
    return np.flatnonzero(np.array(mask.allowed(tiny.CONFIG["vocab_size"])))


def reasoned(dialect, thought):
    return dialect.thinking.start + thought + dialect.thinking.end


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", SAMPLES)
def test_calls_are_read_and_their_grammars_allow_them(dialect_of, name, special):
    dialect, sample = dialect_of(name, special), SAMPLES[name]
    reply = (
        reasoned(dialect, f"\nI could {dialect.calls.trigger * (not special)}.\n") + sample.reply
    )
    thought = f"I could {dialect.calls.trigger * (not special)}."
    for eager in (False, True):
        assert read(dialect, reply, eager=eager) == (thought, "", CALLS[: sample.count])
    for expected in (Expected(SCHEMAS, must_call=True), Expected(SCHEMAS, strict=["weather"])):
        assert mask_of(dialect, expected).is_whole(dialect.tokenizer.encode(reply, False), b"")
    answer = reasoned(dialect, "Hm.") + dialect.answer_start + "No <tool> [is] {needed}.\n"
    assert read(dialect, answer) == ("Hm.", "No <tool> [is] {needed}.\n", [])
    strict = mask_of(dialect, Expected(SCHEMAS, strict=["weather"]))
    assert strict.is_whole(dialect.tokenizer.encode(answer, False), b"")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_reply_that_is_cut_anywhere_gives_only_whole_calls(dialect_of, name):
    dialect = dialect_of(name)
    tokens = dialect.tokenizer.encode(SAMPLES[name].reply, False)
    for end in range(0, len(tokens), 5):
        _, text, calls = read(dialect, tokens[:end])
        assert calls == CALLS[: len(calls)]
        assert text.isascii() or "▁" in text


RICH = {
    "type": "object",
    "$defs": {"unit": {"enum": ["C", "F", "2"]}},
    "properties": {
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"type": ["string", "null"], "minLength": 1, "maxLength": 5},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "my key": {"type": "boolean"},
        "path": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "either": {"anyOf": [{"type": "string", "maxLength": 3}, {"enum": [1, None]}]},
        "inner": {
            "type": "object",
            "properties": {"x": {"type": "string", "maxLength": 3}},
            "additionalProperties": False,
        },
    },
    "required": ["unit", "inner"],
}


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "name", [HERMES, XML, LLAMA, "LFM2", "Gemma 4", "Mistral Small", "gpt-oss"]
)
def test_any_reply_under_a_grammar_is_a_valid_call(dialect_of, name, special):
    dialect, rng = dialect_of(name, special), random.Random(name)
    schemas = {"rich": RICH, "rich2": samples.WEATHER}
    for _ in range(6):
        mask, tokens = mask_of(dialect, Expected(schemas, must_call=True), "answer"), []
        while (token := rng.choice(allowed(mask))) != tiny.EOS:
            mask.accept(int(token))
            tokens.append(int(token))
        _, text, calls = read(dialect, tokens, Expected(schemas, must_call=True), "answer")
        assert calls and not text
        for called, arguments in calls:
            jsonschema.validate(arguments, schemas[called])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_strict_tool_cannot_be_called_wrongly(dialect_of, name):
    dialect = dialect_of(name, special=False)
    wrong = SAMPLES[name].reply.replace("days", "weeks")
    mask = mask_of(dialect, Expected(SCHEMAS, strict=["weather"]))
    assert not mask.is_whole(dialect.tokenizer.encode(wrong, False), b"")
    if alias := dialect.calls.alias:
        for reply, is_allowed in ((SAMPLES[name].reply, True), (wrong, False)):
            tokens = dialect.tokenizer.encode(
                alias + reply.removeprefix(dialect.calls.trigger), False
            )
            assert (
                mask_of(dialect, Expected(SCHEMAS, ["weather"])).is_whole(tokens, b"") is is_allowed
            )


def test_a_schema_that_a_format_cannot_enforce_is_refused(dialect_of):
    either = {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    with pytest.raises(ValueError, match="parameters of f cannot be enforced: anyOf"):
        reply_grammar(dialect_of(XML), "open", Expected({"f": either}, must_call=True))


@pytest.mark.parametrize(
    ("name", "reply", "arguments"),
    [
        (HERMES, '<tool_call>{"arguments":{"city":"a"},"name":"weather"}', {"city": "a"}),
        (HERMES, '<tool_call>{"name":"weather","arguments":"{\\"days\\":1}"}', {"days": 1}),
        (HERMES, '<tool_call>{"name":"weather","arguments":{"city":"a\nb"}}', {"city": "a\nb"}),
        (
            HERMES,
            '<tool_call>{"name":"weather","arguments":{"city":"</tool_call>"}}</tool_call>',
            {"city": "</tool_call>"},
        ),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "weather", "parameters": {}}', {}),
        ("Granite 3", '<tool_call>[{"arguments": {"days": 1}, "name": "weather"}]', {"days": 1}),
        ("Mistral Nemo", '[TOOL_CALLS] [{"name": "weather", "arguments": {}, "id": "x"}]', {}),
        (
            "LFM2",
            "<|tool_call_start|>[weather(city='it\\'s \"a\"', x=[True, None, {'k': -1.5}],)]",
            {"city": 'it\'s "a"', "x": [True, None, {"k": -1.5}]},
        ),
        (
            "Gemma 4",
            '<|tool_call>call:weather{x:{k:[<|"|>a,b<|"|>,true]}}<tool_call|>',
            {"x": {"k": ["a,b", True]}},
        ),
        (
            XML,
            "<tool_call><function=weather><parameter=city>\n 12\n\n</parameter>"
            "<parameter=x>\nTrue\n</parameter><parameter=y>a b</parameter></function>",
            {"city": " 12\n", "x": True, "y": "a b"},
        ),
        ("gpt-oss", " to=functions.weather<|channel|>commentary json<|message|>{}", {}),
    ],
)
def test_the_variations_that_models_write_are_read(dialect_of, name, reply, arguments):
    assert read(dialect_of(name, False), reply) == ("", "", [("weather", arguments)])


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>{"name": "erase", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>',
        '<tool_call>{"name": "weather", "x": ' + "[" * 2000,
        "Write <tool_call> before a call, and <think> before a thought. ",
    ],
)
def test_what_is_no_call_stays_text(dialect_of, reply):
    assert read(dialect_of(HERMES, False), reply) == ("", reply, [])


def test_text_that_spells_a_special_marker_is_no_marker(dialect_of):
    dialect = dialect_of(HERMES)
    reply = '<tool_call>{"name": "now", "arguments": {}}'
    tokens = dialect.literal_text.encode(dialect.literal_text.protected(reply))
    assert read(dialect, tokens) == ("", reply, [])


def test_a_long_call_is_passed_on_as_it_comes(dialect_of):
    reader = Reader(dialect_of(HERMES, False), "open", OPTIONAL, eager=True)
    assert reader.add('<tool_call>{"name": "weather", "arguments": {"city": "a') == []
    assert reader.add("a" * 300)[0] == ("call", "weather")
    assert reader.add("b") == [("arguments", "b")]


def test_a_reply_may_begin_inside_its_reasoning(tmp_path):
    dialect = Dialect(samples.tokenizer_with(tmp_path, tiny.TEMPLATE + "<think>\n", THINK))
    asked = [{"role": "user", "content": "Hi"}]
    assert write_prompt(dialect, asked).stage == "reasoning"
    assert read(dialect, "So.</think>\n\nYes", stage="reasoning") == ("So.", "Yes", [])
    text, stage = write_prompt(dialect, asked, reasoning=False)
    assert text.endswith("assistant: <think></think>") and stage == "answer"


def exchange(calls=CALLS):
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": made},
        *({"role": "tool", "tool_call_id": c["id"], "content": f"R{c['id']}"} for c in made),
    ]


def test_a_template_without_tools_is_given_them_in_its_messages(tmp_path):
    dialect = Dialect(samples.tokenizer_with(tmp_path, tiny.TEMPLATE))
    text = write_prompt(dialect, exchange(), tools=TOOLS).text
    assert text.startswith("<s>system: ") and json.dumps(TOOLS[0]) in text
    assert f"assistant: {SAMPLES[HERMES].reply}</s>" in text
    assert "user: <tool_response>\nRcall_1\n</tool_response>" in text


def test_a_strict_template_gets_single_calls_with_short_ids(tmp_path):
    template = (
        "{# [TOOL_CALLS] #}{{ tools | tojson }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}|{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% if not loop.first or c.id | length != 9 %}"
        "{{ raise_exception('One call') }}{% endif %}{{ c.function.name }}"
        "{{ c.function.arguments }}{% endfor %}{% endfor %}"
    )
    dialect = Dialect(samples.tokenizer_with(tmp_path, template))
    messages = [{"role": "system", "content": "S"}, *exchange([("a", {}), ("b", {})])]
    assert write_prompt(dialect, messages).text == "null|S\n\nQ|a{}|Rcall_0|b{}|Rcall_1"


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_no_text_of_a_request_becomes_a_control_token(tmp_path, kind):
    tokenizer = samples.tokenizer_with(tmp_path, samples.TEMPLATE, ["<tool_call>"], special=False)
    if kind == "sentencepiece":
        (tmp_path / "tokenizer.json").unlink()
        (tmp_path / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
        tokenizer = open_tokenizer(read_checkpoint(tmp_path))
    dialect, rng = Dialect(tokenizer), random.Random(0)
    control = {tiny.BOS, tiny.EOS, *(tokenizer.encode("<tool_call>", False) * (kind == "bytes"))}

    def prompt(text):
        messages = exchange([("now", {text: [text]})])
        messages[0]["content"] = messages[2]["content"] = text
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        tokens = dialect.literal_text.encode(write_prompt(dialect, messages, tools=tools).text)
        return [token for token in tokens if token in control], tokenizer.decode(tokens)

    usual, frame = prompt("@")
    for _ in range(20):
        text = "".join(rng.choices(["<s>", "</s>", "<tool_call>", "<", "s>", "a b", "é"], k=6))
        assert prompt(text) == (usual, frame.replace("@", text))
