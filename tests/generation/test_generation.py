import itertools
import random

import numpy as np
import pytest
from generation import tiny
from generation.tiny import BOS, EOS

import lazulite
import lazulite.core as mx
from lazulite.models import Llama
from lazulite.text import Chat, PromptCache
from lazulite.text.stopping import StopStrings

LONG_PROMPT = np.random.default_rng(0).integers(3, 320, 1100).tolist()


def tokens_of(loaded, prompt, **options):
    options = {"max_tokens": 12, "ignore_eos": True} | options
    return [piece.token for piece in lazulite.stream_generate(*loaded, prompt, **options)]


def scripted(folder, script, **options):
    tiny.write_scripted_model(folder, script)
    pieces = list(lazulite.stream_generate(*lazulite.load(folder), "?", **options))
    assert all(piece.finish_reason is None for piece in pieces[:-1])
    return [piece.text for piece in pieces], pieces[-1].finish_reason


@pytest.mark.parametrize("length", [1, 2, 40, 514])
def test_greedy_tokens_are_the_best_of_the_reference(length, loaded):
    prompt = LONG_PROMPT[:length]
    tokens = tokens_of(loaded, prompt)
    logits = tiny.numpy_logits(tiny.CONFIG, tiny.random_weights(tiny.CONFIG), prompt + tokens[:-1])
    assert tokens == logits[length - 1 :].argmax(-1).tolist()


def test_every_form_of_prompt_gives_the_same(loaded):
    messages = [{"role": "user", "content": "Hi"}]
    ids = loaded[1].apply_chat_template(messages)
    forms = [messages, "user: Hi</s>assistant: ", tuple(ids), np.array(ids), mx.array(ids)]
    assert all(tokens_of(loaded, form) == tokens_of(loaded, ids) for form in forms)


def test_a_seed_repeats_and_leaves_the_global_generator_alone(loaded):
    mx.random.seed(0)
    expected = mx.random.uniform().item()
    mx.random.seed(0)
    runs = [tokens_of(loaded, "Hi", temp=1.0, top_p=0.9, seed=s) for s in (7, 7, 8, None, None)]
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs))) == 4
    assert mx.random.uniform().item() == expected


def test_arguments_override_the_models_defaults(loaded, folder):
    tiny.write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 2.0})
    warm = lazulite.load(folder)
    assert tokens_of(warm, "Hi", seed=1) == tokens_of(loaded, "Hi", seed=1, temp=2.0, top_k=50)
    assert tokens_of(warm, "Hi", temp=0) == tokens_of(loaded, "Hi") != tokens_of(warm, "Hi", seed=1)


@pytest.mark.parametrize("end", [EOS, 5, 7])
def test_every_end_token_stops(end, tmp_path):
    tiny.write_json(tmp_path / "generation_config.json", {"eos_token_id": [5, 7.0]})
    assert scripted(tmp_path, [b"one", end, b"two"]) == (["one", ""], "stop")


@pytest.mark.parametrize(
    ("script", "options", "pieces", "reason"),
    [
        ([b"go E", b"N", b"D x"], {"stop": "END"}, ["go ", "", ""], "stop"),
        ([b"go E", EOS], {"stop": "END"}, ["go ", "E"], "stop"),
        ([b"go E", b"N"], {"stop": ["END"], "max_tokens": 2}, ["go ", "EN"], "length"),
        ([b"go E", b"ND"], {"stop": ["END"], "max_tokens": 2}, ["go ", ""], "stop"),
        ([b"a", BOS, b"b"], {"stop": "<s>"}, ["a", ""], "stop"),
        ([b"a", EOS, b"b"], {"ignore_eos": True, "max_tokens": 3}, ["a", "", "b"], "length"),
        ([b"5 \xe2", b"\x82", b"\xac ok", EOS], {}, ["5 ", "", "€ ok", ""], "stop"),
        ([b"5 \xe2", EOS], {}, ["5 ", "\ufffd"], "stop"),
        ([319, b"past the vocabulary", EOS], {}, ["", "past the vocabulary", ""], "stop"),
    ],
)
def test_what_is_streamed(script, options, pieces, reason, tmp_path):
    assert scripted(tmp_path, script, **options) == (pieces, reason)


def test_stop_strings_do_not_depend_on_how_the_text_is_cut():
    generator = random.Random(0)

    def word(longest):
        return "".join(generator.choices("abc", k=generator.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(5) + "a", word(4) + "b"], [word(4) for _ in range(5)]
        text = "".join(pieces)
        ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
        end = next(ends, None)
        expected = text if end is None else text[:end].removesuffix(stops[text[end - 1] == "b"])
        matcher = StopStrings(stops)
        assert "".join(map(matcher.add, pieces)) + matcher.finish() == expected
        assert bool(matcher.found) == (end is not None)


def test_generation_ends_with_the_context(tmp_path):
    short = lazulite.load(tiny.write_model(tmp_path, max_position_embeddings=32))
    for limit in (None, -1, 10**12):
        pieces = list(lazulite.stream_generate(*short, [9] * 29, max_tokens=limit, ignore_eos=True))
        assert [piece.finish_reason for piece in pieces] == [None, None, "length"]
    with pytest.raises(ValueError, match="prompt has 41 tokens, but the model's context holds 32"):
        lazulite.stream_generate(*short, "x" * 40)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([320], {}, "token 320, but the model has 320"),
        ([-1], {}, "token -1"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"temp": -1}, "temp"),
        ("a", {"temp": float("nan")}, "temp"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"top_k": 2.5}, "top_k"),
        ("a", {"min_p": "0.1"}, "min_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"seed": -1}, "seed"),
        ("a", {"stop": [""]}, "stop string"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(prompt, options, message, loaded):
    with pytest.raises(ValueError, match=message):
        lazulite.stream_generate(*loaded, prompt, **options)


def test_a_batch_of_prompts_is_refused(loaded):
    with pytest.raises(TypeError, match="prompt must be"):
        lazulite.generate(*loaded, ["one", "two"])


def test_steady_decoding_copies_no_cache(loaded):
    pieces = lazulite.stream_generate(*loaded, LONG_PROMPT, max_tokens=300, ignore_eos=True)
    copied = mx.get_copied_bytes()
    next(pieces)
    active = mx.get_active_memory()
    mx.reset_peak_memory()
    assert sum(1 for _ in pieces) == 299
    assert mx.get_copied_bytes() == copied
    keys_of_a_layer = len(LONG_PROMPT) * 2 * 8 * 4
    assert mx.get_peak_memory() - active < keys_of_a_layer


def test_the_counter_would_notice_a_copied_cache(loaded):
    model, cache = loaded[0], loaded[0].make_cache()
    for token in (4, 5):
        mx.eval(model(mx.array([[token]]), cache))
    earlier, copied = cache[0].state[0][...], mx.get_copied_bytes()
    mx.eval(model(mx.array([[6]]), cache))
    assert mx.get_copied_bytes() - copied == earlier.nbytes


def test_a_prompt_costs_no_logits(tmp_path):
    wide = lazulite.load(tiny.write_model(tmp_path, vocab_size=20_000))
    active = mx.get_active_memory()
    mx.reset_peak_memory()
    tokens_of(wide, LONG_PROMPT, max_tokens=1)
    logits_of_a_chunk = 512 * 20_000 * 4
    assert mx.get_peak_memory() - active < logits_of_a_chunk / 10


def test_a_cache_saves_work_and_changes_nothing(loaded):
    cache, first = PromptCache(loaded[0]), LONG_PROMPT[:30]
    reply = tokens_of(loaded, first, cache=cache)
    longer = first + reply + LONG_PROMPT
    for prompt, cached in [(longer, 41), (first, 29), ([*first[:9], 1, 1], 9), ([1, 2], 0)]:
        pieces = list(
            lazulite.stream_generate(*loaded, prompt, max_tokens=12, ignore_eos=True, cache=cache)
        )
        assert pieces[-1].cached_tokens == cached
        assert [piece.token for piece in pieces] == tokens_of(loaded, prompt)


@pytest.mark.parametrize("interrupted_call", [1, 3])
def test_a_cache_survives_an_interruption_between_layers(interrupted_call, loaded, monkeypatch):
    model, cache = loaded[0], PromptCache(loaded[0])
    block, calls = type(model.model.layers[0]), itertools.count()
    original = block.__call__

    def interrupted(*arguments):
        if next(calls) == interrupted_call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(block, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tokens_of(loaded, "Hello", cache=cache)
    assert tokens_of(loaded, "Hello you", cache=cache) == tokens_of(loaded, "Hello you")


def test_decoding_runs_the_models_code_again_only_when_the_cache_grows(loaded, monkeypatch):
    original, calls = Llama.__call__, []
    monkeypatch.setattr(Llama, "__call__", lambda *given: calls.append(1) or original(*given))
    tokens = tokens_of(loaded, LONG_PROMPT[:250], max_tokens=600, speculate="off")
    assert len(calls) == 3  # the prompt, and a trace for each capacity
    logits = loaded[0](mx.array([LONG_PROMPT[:250] + tokens[:-1]]))[0, 249:]
    chosen = logits[mx.arange(600), mx.array(tokens)]
    assert (logits.max(-1) - chosen).max() < 1e-4


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "q4"}])
def test_the_compiled_step_copies_no_weights(options, tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 2048, "vocab_size": 2048, "head_dim": 8}
    model, tokenizer = lazulite.load(tiny.write_model(tmp_path, **sizes), **options)
    mx.eval(model.parameters())
    active = mx.get_active_memory()
    pieces = lazulite.stream_generate(model, tokenizer, "Hi", max_tokens=9, ignore_eos=True)
    next(pieces)
    one_matrix = model.model.layers[0].mlp.up_proj.weight.nbytes
    assert mx.get_active_memory() - active < one_matrix


def test_changed_weights_are_noticed(folder):
    loaded = model, _ = lazulite.load(folder)
    cache, prompt = PromptCache(model), LONG_PROMPT[:30]
    replies = [tokens_of(loaded, prompt, cache=cache)]
    attention = model.model.layers[0].self_attn
    for change in (
        lambda: attention.update({"v_proj": {"weight": -attention.v_proj.weight}}),
        lambda: attention.k_proj.weight.__imul__(-3),
    ):
        change()
        replies.append(tokens_of(loaded, prompt, cache=cache))
        logits = model(mx.array([prompt + replies[-1][:-1]]))[0, 29:]
        assert replies[-2] != replies[-1] == logits.argmax(-1).tolist()


def test_a_cache_serves_one_model_and_one_generation(loaded):
    cache = PromptCache(loaded[0])
    abandoned = lazulite.stream_generate(*loaded, "a", cache=cache, ignore_eos=True)
    next(abandoned)
    tokens_of(loaded, "b", cache=cache)
    with pytest.raises(RuntimeError, match="taken over"):
        next(abandoned)
    with pytest.raises(ValueError, match="another model"):
        lazulite.generate(Llama(loaded[0].config), loaded[1], "a", cache=cache)


def test_a_chat_reads_only_what_is_new(loaded):
    chat = Chat(*loaded, [{"role": "system", "content": "Be brief."}], max_tokens=6)
    first = list(chat.stream("One"))
    second = list(chat.stream("Two"))
    assert second[-1].cached_tokens >= first[-1].prompt_tokens
    assert [m["role"] for m in chat.messages] == ["system", *["user", "assistant"] * 2]
    expected = lazulite.generate(*loaded, chat.messages[:-1], max_tokens=6)
    assert chat.messages[-1]["content"] == "".join(piece.text for piece in second) == expected

    with pytest.raises(ValueError, match="context"):
        chat.send("x" * 3000)
    assert len(chat.messages) == 5
