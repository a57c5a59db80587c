"""The forms of a row, and rows that are longer than the default context."""

import json
import shutil
from pathlib import Path

import pytest
from generation import tiny

import lazulite
from lazulite.text import read_messages, read_prompts
from lazulite.train import evaluate_llama, train_llama
from lazulite.train.checkpoints import CHECKPOINT, TrainingCheckpoint
from lazulite.train.language import evaluation, training
from lazulite.train.language.rows import checked_row

SYSTEM, USER, REPLY = MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add.\n\n2, 3"},
    {"role": "assistant", "content": "Five"},
]
SHAREGPT = [
    {"from": speaker, "value": message["content"], "weight": None}
    for speaker, message in zip(["system", "human", "gpt"], MESSAGES, strict=True)
]
ALPACA = {"system": "Be brief.", "instruction": "Add.", "input": "2, 3", "output": "Five"}
PAIR = {"prompt": USER["content"], "completion": "Five"}
FUNCTION = {"name": "add", "arguments": {"a": "é"}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT, "id": "a7"},
        {"conversations": SHAREGPT[1:], "system": "Be brief.", "tools": ""},
        {"conversation": MESSAGES},
        {"messages": json.dumps(MESSAGES), "tools": []},
        {"messages": MESSAGES, "system": "Be brief.", "prompt": USER["content"]},
        ALPACA,
        ALPACA | {"instruction": USER["content"], "input": "", "messages": []},
        PAIR | {"system": "Be brief."},
        PAIR | {"System_Prompt": "Be brief.", "text": f"Be brief. Q: {USER['content']} A: Five"},
        {"prompt": [SYSTEM, USER], "completion": [REPLY]},
        {"prompt": [SYSTEM, USER], "completion": "Five"},
    ],
)
def test_every_form_is_the_row_of_messages(row):
    assert checked_row(row, "line 1") == {"messages": MESSAGES}


def test_earlier_turns_are_trained_unless_they_are_in_a_prompt():
    row = {"instruction": USER["content"], "output": "Five", "history": [[USER["content"], "Five"]]}
    assert checked_row(row, "")["messages"] == [USER, REPLY] * 2
    row = {"prompt": [USER, REPLY, USER], "completion": [REPLY]}
    assert checked_row(row, "")["messages"] == [USER, REPLY | {"weight": 0}, USER, REPLY]


def test_an_alpaca_row_may_repeat_itself_as_text():
    text = "Be brief.\n### Instruction:\nAdd.\n\n### Input:\n2, 3\n\n### Response:\nFive"
    assert checked_row(ALPACA | {"text": text}, "") == {"messages": MESSAGES}


def test_calls_and_tools_may_be_strings_of_json():
    call = {"type": "function", "function": FUNCTION}
    quoted = call | {"function": FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}}
    result = {"role": "tool", "content": "5"}
    expected = [USER, {"role": "assistant", "tool_calls": [call]}, result]
    for message, beside in [
        ({"role": "assistant", "content": None, "tool_calls": [quoted]}, {"tools": TOOLS}),
        ({"role": "assistant", "tool_calls": json.dumps([call])}, {"tools": json.dumps(TOOLS)}),
        ({"role": "assistant", "function_call": FUNCTION}, {"functions": [{"name": "add"}]}),
        ({"from": "function_call", "value": json.dumps(FUNCTION)}, {"tools": [json.dumps(*TOOLS)]}),
    ]:
        row = {"messages": [USER, message, {"from": "observation", "value": "5"}], **beside}
        assert checked_row(row, "") == {"messages": expected, "variables": {"tools": TOOLS}}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": MESSAGES, "system": "Be long."}, "differs from its system message"),
        ({"messages": MESSAGES[:2], "completion": "Five"}, '"completion" beside "messages"'),
        (PAIR | {"text": "More."}, '"text" beside "prompt"'),
        (PAIR | {"input": "4, 5"}, '"input" beside "prompt"'),
        ({"text": "A story.", "system": "Be brief."}, '"system" beside "text"'),
        ({"text": "One", "Text": "Two"}, 'two fields named "text"'),
        (PAIR | {"label": False}, '"label": false'),
        (PAIR | {"weight": 0}, '"weight": 0'),
        (PAIR | {"images": ["cat.png"]}, "reads only text"),
        (PAIR | {"tools": "add, subtract"}, '"tools" at .* not valid JSON'),
        ({"messages": [REPLY | {"tool_calls": [{"arguments": "[1]"}]}]}, "must be a JSON object"),
        ({"messages": [REPLY | {"content": [{"type": "reasoning", "text": "a"}]}]}, "needs text"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "Give each row"),
    ],
)
def test_an_ambiguous_row_is_refused_with_its_place(row, cause, base, tmp_path):
    with pytest.raises(ValueError, match=cause) as error:
        evaluate_llama(base, write_rows(tmp_path / "rows.jsonl", PAIR, row))
    assert f"line 2 of {tmp_path / 'rows.jsonl'}" in str(error.value)


def test_text_that_is_not_read_is_reported(base, tmp_path, caplog):
    rows = PAIR | {"id": "a7", "score": 3}, PAIR | {"context": "A page.", "tools": TOOLS}
    rows += ({"messages": [REPLY, USER, REPLY | {"name": "bot", "plan": "Count."}]},)
    evaluate_llama(base, write_rows(tmp_path / "rows.jsonl", *rows))
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        '1 row (line 2) given "tools", which the chat template does not show to the model.',
        '1 row (line 2) with "context", which is not read.',
        "1 row (line 3) opened by a reply, which has no prompt and so is only read.",
        '1 row (line 3) with "plan" in a reply, which is not read.',
    ]


def test_a_file_of_prompts_keeps_its_system_text_and_tools(run, tmp_path):
    rows = PAIR | {"system": "Be brief."}, ALPACA, {"conversations": SHAREGPT[:2]}
    assert read_prompts(write_rows(tmp_path / "a.jsonl", *rows)) == [[SYSTEM, USER]] * 3
    path = write_rows(tmp_path / "b.jsonl", {"messages": [USER], "tools": TOOLS})
    assert read_messages(path) == [USER]

    folder = tiny.write_model(tmp_path / "model")
    tiny.write_tokenizer(folder, chat_template="{{ tools | tojson }}")
    command = ["generate", "--model", folder, "-m", 1, "--json", "--system-prompt", "Hi"]
    assert run(*command, "--messages", path).fields["prompt_tokens"] == len(json.dumps(TOOLS))
    (result,) = run(*command, "--prompts-file", path).fields["results"]
    assert result["prompt_tokens"] == len(json.dumps(TOOLS))
    pieces = lazulite.stream_generate(*lazulite.load(folder), read_messages(path), max_tokens=1)
    assert next(pieces).prompt_tokens == len(json.dumps(TOOLS))


def test_the_context_fits_the_rows_up_to_the_models(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(evaluation, "_ROW_CONTEXT", 32)
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=128)
    data = write_rows(tmp_path / "rows.jsonl", {"prompt": "x" * 90, "completion": "yes"})
    assert evaluate_llama(model, data)["tokens"] == 4
    options = {"model": model, "lora": True, "steps": 1, "validation": data}
    assert train_llama(data, tmp_path / "out", **options)["val_tokens"] == 4
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    with pytest.raises(ValueError, match="context for rows was 128 and is now 32"):
        short = write_rows(tmp_path / "short.jsonl", {"prompt": "x", "completion": "y"})
        train_llama(
            short, tmp_path / "out", **options | {"validation": short}, context=32, resume=True
        )

    write_rows(data, PAIR, {"prompt": "x" * 200, "completion": "yes"})
    assert evaluate_llama(model, data)["tokens"] == 5
    assert "(line 2) skipped, since no answer begins within the context of 128" in caplog.text


def test_a_new_model_gets_the_context_that_its_rows_need(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", {"prompt": "1" * 300, "completion": "2"})
    summary = train_llama(
        data, tmp_path / "out", hidden_size=32, layers=1, steps=1, validation=data
    )
    assert summary["val_tokens"] == 2
    assert lazulite.load(tmp_path / "out")[0].context_length == 302


def test_a_share_to_validate_on_is_honoured_or_refused(base, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", PAIR, PAIR)
    with pytest.raises(ValueError, match=r"--validation-fraction 0\.2 of .* holds nothing"):
        train_llama(data, tmp_path / "out", model=base, lora=True, validation_fraction=0.2)


def test_a_run_of_the_first_release_resumes_though_more_tokens_end_a_reply(tmp_path, monkeypatch):
    saved = Path(__file__).parents[1] / "interface/saved/0.1.0"
    monkeypatch.chdir(shutil.copytree(saved, tmp_path / "saved"))
    identity = TrainingCheckpoint.read(Path("run", CHECKPOINT)).identity

    def load(*arguments, **options):
        model, tokenizer = lazulite.load(*arguments, **options)
        tokenizer.eos_token_ids.add(tiny.UNK)
        return model, tokenizer

    monkeypatch.setattr(training, "load", load)
    lora = {"model": "q4", "lora_rank": 2, "lora_targets": "q_proj,down_proj"}
    settings = {"schedule": "constant", "learning_rate": 0.02, "batch_size": 2}
    for steps in (5, 6):
        summary = train_llama("answers.jsonl", "run", steps=steps, resume=True, **lora, **settings)
        assert summary["resumed_from_step"] == steps - 1
    assert TrainingCheckpoint.read(Path("run", CHECKPOINT)).identity == identity
