"""`embed` and `rerank`, as calls and as commands."""

import json
import random

import numpy as np
import pytest
from embedding import encoders
from embedding.encoders import CROSS, TEXTS, cosines
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.convert import convert, inspect
from lazulite.embedding import TooLong, encoder_task, read_texts, running

LONG = "fox " * 100


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    embedder = encoders.write_model(root / "embedder")
    encoders.declare(embedder, None, "Normalize", encoder={"max_seq_length": 40})
    return embedder, encoders.write_model(root / "cross", CROSS), tiny.write_model(root / "llama")


@pytest.fixture(scope="module")
def embedder(folders):
    return lazulite.load_encoder(folders[0])


@pytest.mark.parametrize("budget", [1, 50, 2048])
def test_a_batch_gives_each_text_its_own_embedding(embedder, budget, monkeypatch):
    monkeypatch.setattr(running, "_BATCH_TOKENS", budget)
    draw = random.Random(budget)
    texts = [draw.choices(range(320), k=draw.choice([1, 2, 7, 7, 17, 40])) for _ in range(30)]
    alone = [np.array(embedder.embed([text]))[0] for text in texts]
    np.testing.assert_allclose(np.array(embedder.embed(texts)), alone, atol=1e-5)


def test_shapes_and_options(embedder):
    whole, plain = (np.array(embedder.embed(TEXTS, normalize=flag)) for flag in (None, False))
    np.testing.assert_allclose(whole * np.linalg.norm(plain, axis=1)[:, None], plain, atol=1e-5)
    short = np.array(embedder.embed(TEXTS, dimensions=5))
    np.testing.assert_allclose(
        short * np.linalg.norm(plain[:, :5], axis=1)[:, None], plain[:, :5], atol=1e-5
    )
    assert (embedder.embed("fox").shape, embedder.embed([]).shape) == ((64,), (0, 64))
    assert mx.allclose(embedder.embed("fox", prompt="the "), embedder.embed("the fox"))
    assert mx.allclose(embedder.embed([embedder.encode(["fox"])[0].tokens]), embedder.embed("fox"))


def test_a_long_text_is_refused_or_cut_aloud(folders, embedder, caplog):
    with pytest.raises(TooLong, match="Text 2 needs 102 tokens, but the model takes 40"):
        embedder.embed(["dog", LONG])
    cut = embedder.embed(["dog", LONG], truncate=True)[1]
    assert "Text 2 was truncated to 40 tokens, which lost 62" in caplog.text
    assert mx.allclose(cut, embedder.embed("fox " * 38), atol=1e-5)
    assert lazulite.load_encoder(folders[0], max_length=66).encode(["fox " * 64])[0].cut == 0
    with pytest.raises(ValueError, match="has 66 positions"):
        lazulite.load_encoder(folders[0], max_length=67)
    with pytest.raises(TooLong, match="Text 1 needs 104 tokens, but the model takes 66"):
        lazulite.rerank(folders[1], "fox", [LONG])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([[320]], {}, "Text 1 must be a string, or a list of token ids from 0 to 319"),
        (["a", None], {}, "Text 2 must be a string"),
        ([b"a"], {}, "Text 1 must be a string"),
        ([[]], {}, "Text 1 is empty"),
        (["\ud800"], {}, "Text 1 holds half of a character"),
        (["a"], {"dimensions": 65}, "1 to 64 dimensions"),
        (["a"], {"prompt_name": "query"}, "no prompt named 'query'"),
        ([[1]], {"prompt": "a"}, "not before token ids"),
    ],
)
def test_bad_input_is_named(embedder, texts, options, message):
    with pytest.raises(ValueError, match=message):
        embedder.embed(texts, **options)


@pytest.mark.parametrize(
    ("dest", "options", "least"),
    [
        ("half", {"dtype": "bfloat16"}, 0.9999),
        ("half.gguf", {"dtype": "float16"}, 0.9999),
        ("q8", {"quantize": "q8"}, 0.999),
        ("q8.gguf", {"quantize": "q8"}, 0.999),
        ("q4", {"calibrate": "text.txt"}, 0.95),
    ],
)
def test_smaller_weights_give_nearly_the_same(folders, dest, options, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(tiny.CORPUS * 20))
    path = convert(folders[0], dest, **options).path
    assert inspect(path).bytes < 0.55 * inspect(folders[0]).bytes
    assert cosines(lazulite.embed(path, TEXTS), lazulite.embed(folders[0], TEXTS)).min() > least


def test_bfloat16_is_computed_in_only_if_it_is_asked_for(folders, tmp_path):
    path, tokens = convert(folders[0], tmp_path / "half", dtype="bfloat16").path, mx.array([[2, 3]])
    assert lazulite.load_encoder(path).model(tokens).dtype == mx.float32
    assert lazulite.load_encoder(path, dtype="bfloat16").model(tokens).dtype == mx.bfloat16


def test_embed_prints_and_saves(folders, embedder, run, tmp_path):
    expected, model = np.array(embedder.embed(["dog", "", "the fox"])), ["--model", folders[0]]
    (tmp_path / "a.txt").write_text("dog\r\n\r\nthe fox\r\n  \r\n")
    done = run("embed", *model, "--texts-file", tmp_path / "a.txt", "--out", tmp_path / "a.npy")
    assert (done.exit_code, done.stdout) == (0, "")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), expected)
    lines = run("embed", *model, "--texts-file", "-", stdin="dog\n\nthe fox").stdout.splitlines()
    np.testing.assert_array_equal(np.float32([json.loads(line) for line in lines]), expected)
    done = run("embed", *model, "--text", "dog", "--text", LONG, "--truncate", "--json")
    fields = json.loads(done.stdout)
    assert (fields["tokens"], fields["truncated"]) == (
        len(embedder.encode(["dog"])[0][0]) + 40,
        [1],
    )
    assert "Text 2 was truncated" in done.stderr
    np.testing.assert_allclose(fields["embeddings"][0], expected[0], atol=1e-5)


def test_rerank_lists_the_best_first_and_keeps_the_order_in_json(folders, run):
    expected = np.array(lazulite.rerank(folders[1], "why", TEXTS[:3]))
    command = "rerank", "--model", folders[1], "--query", "why", "--texts-file", "-"
    fields = json.loads(run(*command, "--json", stdin="\n".join(TEXTS[:3])).stdout)
    np.testing.assert_array_equal(fields["scores"], expected)
    lines = run(*command, "--top", 2, stdin="\n".join(TEXTS[:3])).stdout.splitlines()
    best = np.argsort(-expected)[:2]
    assert [line.split("\t")[1:] for line in lines] == [[str(n + 1), TEXTS[n]] for n in best]


@pytest.mark.parametrize(
    ("command", "kind", "message"),
    [
        (
            "embed --text a",
            1,
            "is a cross-encoder, which scores pairs of texts. Use `lazulite rerank`",
        ),
        ("embed --text a", 2, "declares no pooling. Use `lazulite generate`"),
        ("rerank --query a --text a", 0, "has no classifier"),
        ("rerank --query a --text a", 2, "is no cross-encoder"),
        ("generate --prompt a", 0, "Use `lazulite embed`"),
        ("chat", 1, "Use `lazulite embed`, or `lazulite rerank`"),
        ("evaluate --data a.txt", 0, "is an encoder"),
        ("train llama --lora --data a.txt --out out", 0, "is an encoder"),
        ("embed", 0, "either --text or --texts-file"),
        ("embed --text a --out a.txt", 0, "ends in .npy"),
        ("embed --texts-file a.txt", 0, "--truncate. --max-length allows up to 66"),
    ],
)
def test_a_command_says_what_to_use(folders, run, command, kind, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(LONG * 20)
    done = run(*command.split(), "--model", folders[kind])
    assert (done.exit_code > 0, done.stdout) == (True, "")
    assert message in " ".join(done.stderr.split())


def test_each_kind_of_model_is_told_apart(folders, embedder):
    assert [encoder_task(folder) for folder in folders] == ["embed", "rerank", None]
    assert lazulite.load_encoder(folders[2], pooling="lasttoken").embed("a").shape == (48,)
    with pytest.raises(ValueError, match="is an encoder"):
        lazulite.generate(embedder.model, lazulite.load(folders[2])[1], "a", max_tokens=1)


def test_json_holds_texts_of_many_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text('"a\\nb"\n{"text": "c", "id": 1}\n')
    (tmp_path / "a.json").write_text('["a", {"body": "c"}]')
    assert read_texts(tmp_path / "a.jsonl") == ["a\nb", "c"]
    with pytest.raises(ValueError, match=r"Entry 2 of .*a\.json must be a string"):
        read_texts(tmp_path / "a.json")
