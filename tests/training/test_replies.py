"""A reply is trained as the model has to write it, after the prompt that it gets at inference."""

import random
import re

import numpy as np
import pytest
from generation import tiny

from lazulite.formats import read_tokenizer
from lazulite.text import Tokenizer
from lazulite.train.language.encoding import encode_row
from lazulite.train.language.rows import checked_row

CALLS = (
    "{% if 'tool_calls' in m %}<calls>{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endif %}"
)


def template(reply="{{ m.content }}" + CALLS + "</s>", prefill="", question="", epilogue=""):
    return (
        "<s>{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'assistant' %}<bot>" + reply + "{% else %}"
        + (question or "<{{ m.role }}>{{ m.content }}") + "{% endif %}{% endfor %}" + epilogue
        + "{% if add_generation_prompt %}<bot>" + prefill + "{% endif %}"
    )  # fmt: skip


STRIPPED = "{{ (m.content or '').split('</think>')[-1] }}" + CALLS + "</s>"
TEMPLATES = {
    "plain": template(),
    "moves the system text": template(
        question="{% if m.role != 'system' %}[Q]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} / {% endif %}{{ m.content }}[/Q]{% endif %}"
    ),
    "opens and strips reasoning": template(STRIPPED, "<think>{{ '\\n' }}"),
    "opens and keeps reasoning": template(prefill="<think>"),
    "strips reasoning": template(STRIPPED),
    "shuts reasoning": template(STRIPPED, "<think></think>"),
    "has a field": template(
        "{% if loop.last and m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>"
        "{% endif %}{{ m.content }}" + CALLS + "</s>",
        "<ponder>{{ '</ponder>' if enable_thinking is false else '' }}",
    ),
    "has channels": template(
        "{% if m.thinking %}<why>{{ m.thinking }}</s><bot>{% endif %}<say>{{ m.content }}"
        + CALLS
        + "</s>"
    ),
    "always adds a reminder": template(epilogue="<system>Say it <bot> politely.</s>"),
    "ends a reply late": template("{{ m.content }}" + CALLS + "{{ '' if loop.last else '<unk>' }}"),
    "needs strings": template(
        "{{ m.content.strip() }}{% for c in m.tool_calls %}"
        "{{ '<calls>' + c.function.name + c.function.arguments }}{% endfor %}</s>"
    ),
}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 * 3?"}
CALL = {"type": "function", "function": {"name": "times", "arguments": {"a": 2}}}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer = Tokenizer(read_tokenizer(tiny.write_tokenizer(tmp_path_factory.mktemp("bytes"))))
    tokenizer.eos_token_ids.add(tiny.UNK)
    return tokenizer


def runs(tokenizer, row, **options):
    """For each run of targets, the tokens before it and its text."""
    for example in encode_row(tokenizer, checked_row(row, "line 1"), **options):
        edges = np.flatnonzero(np.diff(example.is_target, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            yield example.tokens[:start], tokenizer.decode(example.tokens[start:stop])


@pytest.mark.parametrize(
    ("name", "message", "written"),
    [
        ("moves the system text", reply("6"), "6</s>"),
        ("opens and strips reasoning", reply("<think>2+2+2</think>6"), "2+2+2</think>6</s>"),
        ("opens and strips reasoning", reply("<think>\n6\n</think>\n6"), "6\n</think>\n6</s>"),
        ("opens and strips reasoning", reply("3+3</think>6"), "3+3</think>6</s>"),
        ("opens and strips reasoning", reply("6"), "</think>6</s>"),
        ("opens and strips reasoning", reply("6", reasoning="3+3"), "3+3\n</think>\n\n6</s>"),
        ("opens and keeps reasoning", reply("<think>3+3</think>6"), "3+3</think>6</s>"),
        ("strips reasoning", reply("<think>6</think>6"), "<think>6</think>6</s>"),
        ("strips reasoning", reply("Close it by </think>."), "Close it by </think>.</s>"),
        ("shuts reasoning", reply("6"), "6</s>"),
        ("has a field", reply("6"), "</ponder>6</s>"),
        ("has a field", reply("6", thinking="3+3"), "3+3</ponder>6</s>"),
        ("has a field", reply("6", reasoning_content="", reasoning="3+3"), "3+3</ponder>6</s>"),
        ("has a field", reply("<think>3+3</think>6"), "3+3</ponder>6</s>"),
        ("has channels", reply("6", reasoning_content="6"), "<why>6</s><bot><say>6</s>"),
        ("always adds a reminder", reply("it"), "it</s>"),
        ("always adds a reminder", reply("", tool_calls=[CALL]), '<calls>times{"a": 2}</s>'),
        ("ends a reply late", reply("6"), "6<unk>"),
        ("ends a reply late", reply("<s>5</s> 6"), "<s>5</s> 6<unk>"),
        ("ends a reply late", reply(None, tool_calls=[CALL]), '<calls>times{"a": 2}<unk>'),
        ("plain", reply("6", tool_calls=None), "6</s>"),
        ("plain", reply("6", tool_calls=[]), "6</s>"),
        ("plain", reply(None, tool_calls=[CALL]), '<calls>times{"a": 2}</s>'),
        ("needs strings", reply(None, tool_calls=[CALL]), '<calls>times{"a": 2}</s>'),
    ],
)
def test_a_reply_is_trained_as_it_has_to_be_written(name, message, written, tokenizer):
    tokenizer.chat_template = TEMPLATES[name]
    prompt = tokenizer.apply_chat_template([SYSTEM, USER])
    assert "Be brief." in tokenizer.decode(prompt)
    assert list(runs(tokenizer, {"messages": [SYSTEM, USER, message]})) == [(prompt, written)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_transformers_gives_the_same_prompts_and_replies(name, reference, tmp_path):
    reference("transformers")
    from training.template_trials import trials

    outcomes = list(trials(TEMPLATES[name], tmp_path))
    assert [trial for trial in outcomes if trial[1] == "failed"] == []
    assert sum(outcome == "passed" for _, outcome, _ in outcomes) >= 6


def test_random_conversations_that_repeat_themselves(tmp_path):
    """With tokens that merge across the end of a prompt, and texts that look like the template."""
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    tokenizer, draw = Tokenizer(read_tokenizer(tmp_path)), random.Random(0)

    def words():
        return " ".join(
            draw.choices(["the", "dog", "bot", "Q", "<bot>", "1", "6"], k=draw.randint(1, 3))
        )

    names = ["plain", "moves the system text", "strips reasoning", "shuts reasoning"]
    sources = [tiny.TEMPLATE, TEMPLATES["always adds a reminder"], *map(TEMPLATES.get, names)]
    for _ in range(50):
        tokenizer.chat_template = draw.choice(sources)
        messages = [{"role": "system", "content": words()}]
        for _ in range(draw.randint(1, 4)):
            thought = draw.choice(["", f"<think>{words()}</think>"])
            messages += [{"role": "user", "content": words()}]
            messages += [reply(thought + words(), weight=draw.choice([0, 1, 1]))]
        trained = [(n, m["content"]) for n, m in enumerate(messages) if m.get("weight")]
        examples = encode_row(tokenizer, {"messages": messages})
        found = [e.tokens[:at] for e in examples for at in range(1, len(e.tokens))
                 if e.is_target[at] > e.is_target[at - 1]]  # fmt: skip
        assert found == [tokenizer.apply_chat_template(messages[:n]) for n, _ in trained]
        texts = [text for _, text in runs(tokenizer, {"messages": messages})]
        assert texts == [content + "</s>" for _, content in trained]


def test_turns_share_an_example_only_while_the_prompts_grow(tokenizer):
    row = {"messages": [SYSTEM, *[USER, reply("6")] * 3]}
    for name, count in {"plain": 1, "moves the system text": 3}.items():
        tokenizer.chat_template = TEMPLATES[name]
        assert len(encode_row(tokenizer, row)) == count
    assert len(encode_row(tokenizer, row, most=45)) == 2


@pytest.mark.parametrize("switch", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_reply_of_no_weight_is_read_and_never_trained(switch, tokenizer):
    tokenizer.chat_template = TEMPLATES["plain"]
    messages = [USER, reply("13", **switch), USER, reply("6")]
    prompt = tokenizer.apply_chat_template(messages[:3])
    assert list(runs(tokenizer, {"messages": messages})) == [(prompt, "6</s>")]
    unmasked = [text for _, text in runs(tokenizer, {"messages": messages}, mask_prompt=False)]
    assert unmasked == ["<s><user>2 * 3?<bot>", "<user>2 * 3?<bot>6</s>"]


def test_without_masking_no_turn_counts_twice(tokenizer):
    tokenizer.chat_template = TEMPLATES["strips reasoning"]
    turns = [
        [{"role": "user", "content": f"Q{n}"}, reply(f"<think>R{n}</think>A{n}")] for n in "123"
    ]
    row = {"messages": [message for turn in turns for message in turn]}
    text = "".join(text for _, text in runs(tokenizer, row, mask_prompt=False))
    assert re.findall(r"[QRA]\d", text) == [letter + n for n in "123" for letter in "QRA"]


@pytest.mark.parametrize(
    ("source", "message", "cause"),
    [
        (tiny.TEMPLATE, reply("6", reasoning_content="3+3"), "no place for its reasoning"),
        (TEMPLATES["shuts reasoning"], reply("6", reasoning="3+3"), "chat_template_kwargs"),
        (tiny.TEMPLATE, reply(None, tool_calls=[CALL]), "no place for its tool call"),
        (template(CALLS), reply("Wait.", tool_calls=[CALL]), "its text beside a tool call"),
        (
            template("{{ m.tool_calls[0] if m.tool_calls else m.content }}"),
            reply("", tool_calls=[CALL, CALL]),
            "its further calls",
        ),
        (template(question="{{ m.content * (m.role == 'user') }}"), reply("6"), r"1 \(system\)"),
        (tiny.TEMPLATE, reply("6", weight=0.5), 'Message 3 has "weight": 0.5'),
        (tiny.TEMPLATE, reply(None), "Message 3 has null"),
    ],
    ids=range(8),
)
def test_what_cannot_be_trained_is_refused(source, message, cause, tokenizer):
    tokenizer.chat_template = source
    with pytest.raises(ValueError, match=cause):
        list(runs(tokenizer, {"messages": [SYSTEM, USER, message]}))


def test_a_row_sets_the_variables_of_the_template(tokenizer):
    tokenizer.chat_template = TEMPLATES["has a field"]
    row = {"messages": [USER, reply("6")], "chat_template_kwargs": {"enable_thinking": False}}
    prompt = tokenizer.apply_chat_template([USER], enable_thinking=False)
    assert list(runs(tokenizer, row)) == [(prompt, "6</s>")]
    with pytest.raises(ValueError, match="no place for its reasoning"):
        list(runs(tokenizer, row | {"messages": [USER, reply("6", reasoning_content="3+3")]}))


def test_tools_choose_the_template_that_is_named_for_them(tokenizer):
    tokenizer.chat_templates = {"default": tiny.TEMPLATE, "tool_use": template(), "rag": "found"}
    for tools, opening in [(None, "user: "), ([], "user: "), ([{"name": "f"}], '[{"name": "f"}]')]:
        ((prompt, _),) = runs(tokenizer, {"messages": [USER, reply("6")], "tools": tools})
        assert tokenizer.decode(prompt).startswith("<s>" + opening)
    assert tokenizer.render_chat([USER], chat_template="rag") == "found"
    del tokenizer.chat_templates["default"]
    with pytest.raises(ValueError, match=r"named 'default'.* tool_use, rag"):
        tokenizer.render_chat([USER])
