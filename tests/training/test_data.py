import json
import random

import numpy as np
import pytest
from generation import tiny

import lazulite
from lazulite.text import Tokenizer
from lazulite.train import evaluate_llama
from lazulite.train.language import documents
from lazulite.train.language.data import TARGET, TOKEN, Tokenization
from lazulite.train.language.documents import Documents
from lazulite.train.language.encoding import encode_row
from lazulite.train.language.loss import collate
from lazulite.train.language.scratch import train_tokenizer

ROWS = [{"prompt": "Café?", "completion": "Oui."}, {"prompt": "2 + 2", "completion": "4"}]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "1"},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "2"},
]


@pytest.fixture
def tokenizer(base):
    return lazulite.load(base)[1]


@pytest.fixture
def tokenized(tokenizer, tmp_path):
    def examples(source, context=64, using=tokenizer):
        source = source if isinstance(source, Documents) else Documents(source)
        return Tokenization(using, "", 9999, context, True, tmp_path / "cache", context).examples(
            source
        )

    return examples


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def targets(tokenizer, example):
    return tokenizer.decode(np.array(example.tokens)[example.is_target])


def test_padding_is_masked_by_length_and_not_by_token():
    rows = [[1, 8, 9, 2], [1, 8, 2], [1, 0, 0], [1, 8, 9, 9, 9, 2]]
    _, following, counted = collate([np.array(row, np.uint32) | TARGET for row in rows], 5)
    kept = [
        t[c].tolist()
        for t, c in zip(*(np.array(a).reshape(4, 5) for a in (following, counted)), strict=True)
    ]
    assert kept == [row[1:] for row in rows]


def test_an_answer_follows_the_tokens_that_generate_reads(tokenizer):
    (example,) = encode_row(tokenizer, ROWS[0])
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Café?"}])
    assert example.tokens[: len(prompt)] == prompt
    assert example.tokens.count(tiny.BOS) == 1
    assert targets(tokenizer, example) == "Oui.</s>"
    tokenizer.chat_template = None
    (example,) = encode_row(tokenizer, ROWS[0])
    assert tokenizer.decode(example.tokens) == "<s>Café?Oui.</s>"
    assert targets(tokenizer, example) == "Oui.</s>"


def test_no_token_spans_a_prompt_and_its_answer(tmp_path):
    folder = tiny.write_model(tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    tokenizer = lazulite.load(folder)[1]
    tokenizer.chat_template = None
    for prompt, completion in [("over t", "he dog"), ("over ", "the dog"), ("over", " the dog")]:
        (example,) = encode_row(tokenizer, {"prompt": prompt, "completion": completion})
        assert example.tokens[: example.is_target.index(True)] == tokenizer.encode(prompt)
        assert tokenizer.decode(example.tokens) == "<s>over the dog</s>"


def test_every_reply_of_a_conversation_is_trained_and_nothing_else(tokenizer):
    row = {"messages": TURNS}
    tokenizer.chat_template = tiny.TEMPLATE.replace("{{ eos_token }}", "{{ eos_token }}--")
    (example,) = encode_row(tokenizer, row)
    assert example.tokens == tokenizer.apply_chat_template(TURNS, add_generation_prompt=False)
    assert targets(tokenizer, example) == "1</s>2</s>"

    # Like a reasoning model's template, this writes the last reply in another way.
    marked = "{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' else '' }}"
    tokenizer.chat_template = tiny.TEMPLATE.replace("{{ m.content }}", marked)
    first, second = encode_row(tokenizer, row)
    assert [targets(tokenizer, first), targets(tokenizer, second)] == ["1!</s>", "2!</s>"]
    assert "assistant: 1</s>" in tokenizer.decode(second.tokens)


def test_rows_without_a_target_are_skipped_and_reported(tokenized, tmp_path, caplog):
    rows = [
        ROWS[0],
        {"prompt": "x" * 50, "completion": "lost"},
        {"prompt": "x", "completion": "y" * 50},
        {"messages": TURNS[:2]},
        {"text": "z" * 50},
    ]
    for _ in ("tokenized", "cached"):
        caplog.clear()
        examples = tokenized(write_rows(tmp_path / "rows.jsonl", rows), 40)
        assert [len(examples.example(i, 0)) for i in range(len(examples))] == [30, 41, 41, 12]
        assert (
            "1 row (line 2) skipped, since no answer begins within the context of 40 tokens"
            in caplog.text
        )
        assert "1 row (line 3) cut short" in caplog.text
        assert "1 row (line 4) skipped" in caplog.text


def test_rows_however_they_were_saved(tmp_path):
    lines = [json.dumps(row, ensure_ascii=False) for row in ROWS]
    text = "\n".join(lines)
    for name, data in {
        "bom.jsonl": "\r\n\r\n".join(lines).encode("utf-8-sig"),
        "joined.jsonl": b"\n".join(line.encode("utf-8-sig") for line in lines),
        "wide.jsonl": text.encode("utf-16"),
        "windows.jsonl": text.encode("cp1252"),
        "misnamed.txt": text.encode(),
        "list.json": json.dumps(ROWS).encode(),
        "pretty.json": json.dumps(ROWS, indent=2).encode(),
        "names.jsonl": text.replace('"prompt"', '"text": null, "id": 1, " Prompt"').encode(),
    }.items():
        (tmp_path / name).write_bytes(data)
        assert Documents(tmp_path / name).has_rows
        assert [row for _, row in Documents(tmp_path / name).rows()] == ROWS, name


def test_a_bad_row_is_named(tokenized, tmp_path):
    for line, message in {
        '{"prompt": "a", "completion": "b"': "not valid JSON at line 3",
        '{"text": "a",}': "at line 3: remove the comma",
        '{"text": null}': 'has "text" as null',
        '{"question": "a"}': 'line 3 of .* has "question"',
        '{"prompt": "a", "completion": null}': 'line 3 of .* has "prompt"',
        '{"prompt": "a", "completion": 4}': '"completion" at line 3',
        '{"messages": [{"role": "robot", "content": ""}]}': "Message 1 of line 3",
        '{"text": "\\ud800"}': "At line 3 .* half of a character",
        '"words"': "line 3 of .* not an object",
    }.items():
        (tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{line}\n")
        with pytest.raises(ValueError, match=message):
            tokenized(tmp_path / "rows.jsonl")


def test_a_split_loses_nothing_and_shares_nothing(answers, corpus):
    training, held_out = Documents(answers).split(0.25, seed=1)
    assert len(list(held_out.rows())) == 10
    assert dict(training.rows()) | dict(held_out.rows()) == dict(Documents(answers).rows())
    assert len(list(training.rows())) == 30
    text = corpus.read_text()
    parts = ["".join(part.blocks()) for part in Documents(corpus).split(0.1, seed=1)]
    assert parts == [text[: int(len(text) * 0.9)], text[int(len(text) * 0.9) :]]


def test_a_streamed_corpus_has_the_tokens_of_the_whole(tokenized, corpus, tmp_path, monkeypatch):
    words = random.Random(0).choices(["red", " is not", "\n", "\n\n", "  ", "€", " blue."], k=900)
    text, path = "".join(words), tmp_path / "text.txt"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    tokenizer = Tokenizer(train_tokenizer(Documents(corpus), None, tmp_path))
    assert tokenizer.decode(tokenizer.encode(text)) == "<s>" + text
    monkeypatch.setattr(documents, "_READ_WHOLE", 10)
    monkeypatch.setattr(documents, "_BLOCK", 100)
    windows = tokenized(path, 16, tokenizer)
    scored = [windows.example(index, None) & TOKEN for index in range(len(windows))]
    assert np.concatenate([window[1:] for window in scored]).tolist() == tokenizer.encode(text)[1:]
    assert {window[0] for window in scored} == {tiny.BOS}
    assert {len(windows.example(i, e)) for i in range(len(windows)) for e in range(4)} == {17}

    monkeypatch.setattr(Documents, "blocks", None)
    assert len(tokenized(path, 16, tokenizer)) == len(windows)


def test_evaluation_agrees_with_numpy(base, tokenizer, tmp_path):
    def losses(tokens):
        logits = tiny.numpy_logits(tiny.CONFIG, tiny.random_weights(tiny.CONFIG), tokens)
        return (np.log(np.exp(logits).sum(1)) - logits[range(len(tokens)), np.roll(tokens, -1)])[
            :-1
        ]

    def assert_scores(path, expected, **options):
        scores = evaluate_llama(base, path, **options)
        assert scores["tokens"] == len(expected)
        assert scores["perplexity"] == pytest.approx(np.exp(np.mean(expected)), rel=1e-5)

    texts = [f"user: {row['prompt']}</s>assistant: {row['completion']}</s>" for row in ROWS]
    first, second = (losses(tokenizer.encode(text)) for text in texts)
    write_rows(tmp_path / "test.jsonl", ROWS)
    assert_scores(tmp_path, [*first[-5:], *second[-2:]])
    assert_scores(tmp_path, [*first, *second], mask_prompt=False)

    (tmp_path / "text.txt").write_text(text := " ".join(tiny.CORPUS))
    tokens = tokenizer.encode(text)[:50]
    expected = np.concatenate([losses(tokens[start : start + 20]) for start in (0, 20, 40)])
    assert_scores(tmp_path / "text.txt", expected, context=20, max_tokens=50)
