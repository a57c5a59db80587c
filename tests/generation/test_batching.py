import json
import random

import pytest
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.text import read_prompts, stream_batch

USER = {"role": "user", "content": "Café?\nYes"}


def together(loaded, prompts, **options):
    replies = [[] for _ in prompts]
    for index, piece in stream_batch(*loaded, prompts, **options):
        replies[index].append((piece.token, piece.text, piece.finish_reason))
    return replies


def alone(loaded, prompt, **options):
    pieces = lazulite.stream_generate(*loaded, prompt, **options)
    return [(piece.token, piece.text, piece.finish_reason) for piece in pieces]


def random_prompts(*lengths):
    return [random.Random(seed).choices(range(3, 320), k=n) for seed, n in enumerate(lengths)]


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_a_batch_gives_what_each_prompt_gives_alone(batch_size, folder):
    # With this many end tokens, the replies end at different steps.
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": list(range(3, 320, 9))})
    loaded, prompts = lazulite.load(folder), random_prompts(5, 1, 250, 17, 2, 600, 9, 1, 40, 255)
    expected = [alone(loaded, prompt, max_tokens=14) for prompt in prompts]
    assert len({len(reply) for reply in expected}) > 3
    assert together(loaded, prompts, max_tokens=14, batch_size=batch_size) == expected


def test_each_row_has_its_own_window_and_its_own_end_of_context(tmp_path):
    settings = {"model_type": "mistral", "sliding_window": 6, "max_position_embeddings": 32}
    loaded = lazulite.load(tiny.write_model(tmp_path, **settings))
    prompts, options = random_prompts(31, 3, 20), {"max_tokens": None, "ignore_eos": True}
    replies = together(loaded, prompts, **options)
    assert [len(reply) for reply in replies] == [1, 29, 12]
    assert replies == [alone(loaded, prompt, **options) for prompt in prompts]


def test_each_prompt_samples_with_its_own_seed(loaded):
    options = {"max_tokens": 8, "temp": 1.0, "repetition_penalty": 1.3}
    texts = lazulite.batch_generate(*loaded, iter(["Hi"] * 3), seed=5, **options)
    assert texts == [lazulite.generate(*loaded, "Hi", seed=seed, **options) for seed in (5, 6, 7)]
    assert len(set(texts)) == 3


def test_a_steady_batch_copies_no_cache(loaded):
    pieces = stream_batch(*loaded, random_prompts(3, 90), max_tokens=30, ignore_eos=True)
    next(pieces)
    copied = mx.get_copied_bytes()
    assert sum(1 for _ in pieces) == 59
    assert mx.get_copied_bytes() == copied


def test_bad_batches_are_refused_at_the_call(loaded):
    assert lazulite.batch_generate(*loaded, []) == []
    with pytest.raises(TypeError, match="list of prompts"):
        stream_batch(*loaded, "one prompt")
    with pytest.raises(TypeError, match="no generation option named 'temperature'"):
        stream_batch(*loaded, ["a"], temperature=1)
    with pytest.raises(ValueError, match="Prompt 2: The prompt holds token 999"):
        stream_batch(*loaded, [[5], [999]])
    with pytest.raises(ValueError, match="batch_size"):
        stream_batch(*loaded, ["a"], batch_size=0)


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", "One\r\n\r\n  \n Two\u2028too", ["One", " Two\u2028too"]),
        ("a.txt", '{"a": 1} means?\n', ['{"a": 1} means?']),
        ("a", '[INST] Hi\n"Quoted"\n', ["[INST] Hi", '"Quoted"']),
        ("a", '{"prompt": "One", "id": 3}\n', ["One"]),
        ("a.jsonl", f'"One"\n\n{json.dumps({"messages": [USER]})}\n', ["One", [USER]]),
        ("a.jsonl", json.dumps([USER]), [[USER]]),
        (
            "a.JSON",
            json.dumps(["One", {"prompt": "Two"}, [USER]], indent=2),
            ["One", "Two", [USER]],
        ),
        ("a.json", '{"prompts": ["One", "Two"]}', ["One", "Two"]),
    ],
)
def test_the_layouts_of_a_prompts_file(name, text, prompts, tmp_path):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        assert read_prompts(tmp_path / name) == prompts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "\n \n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
        ("a.jsonl", '"One"\n{"question": "Two"}', "no text in prompt 2 of"),
        ("a.jsonl", '"One"\n{"prompt": "Tw', "line 2.*cut short"),
        ("a.jsonl", '"One"\n[{"role": "user"}]', "Message 1 of prompt 2 of"),
    ],
)
def test_a_faulty_prompts_file_is_explained(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)


def test_the_command_answers_a_file_in_order(run, folder, tmp_path):
    command = ["generate", "--model", folder, "-m", 6, "--system-prompt", "Be brief."]
    questions = ["A long question, " * 9, "Hi", USER["content"]]
    singles = [json.loads(run(*command, "-p", text, "--json").stdout) for text in questions]
    tiny.write_json(path := tmp_path / "prompts.json", [*questions[:2], [USER]])

    printed = json.loads(run(*command, "--prompts-file", path, "--json").stdout)
    fields = ("text", "tokens", "prompt_tokens", "finish_reason")
    assert all(result.pop("accepted_tokens") >= 0 for result in printed["results"])
    assert printed["results"] == [{name: one[name] for name in fields} for one in singles]
    assert printed["generation_tps"] > 0

    plain = run(*command, "--prompts-file", "-", "--batch-size", 2, stdin=path.read_text())
    assert plain.stdout_bytes.decode() == "".join(one["text"] + "\n" for one in singles)
    assert "Reply 3 of 3" in plain.stderr
    assert run(*command, "--prompts-file", path, "-p", "Hi").exit_code == 2
    assert (
        "is a conversation"
        in run(
            "generate", "--model", folder, "--prompts-file", path, "--ignore-chat-template"
        ).stderr
    )
