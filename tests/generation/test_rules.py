"""What generation_config.json says about a reply is honoured, or refused by name."""

import itertools
import json
import random

import pytest
from generation import tiny

import lazulite
from lazulite.convert import convert
from lazulite.engine.rules import Rules
from lazulite.formats import Settings, generation_config

PROMPT = [1, 40, 7, 200, 40, 7, 31]


def reply(folder, settings, prompt=PROMPT, **options):
    tiny.write_json(folder / "generation_config.json", settings)
    return [p.token for p in lazulite.stream_generate(*lazulite.load(folder), prompt, **options)]


def random_rules(draw, likely):
    """Settings about the tokens of `likely`, which the model writes when it has no rules."""

    def word():
        start = draw.randrange(len(likely) - 3)
        return likely[start : start + draw.randint(1, 3)]

    possible = {
        "suppress_tokens": [*draw.sample(likely, 2), 9999],
        "begin_suppress_tokens": likely[:1],
        "bad_words_ids": [word(), word(), [likely[4]]],
        "sequence_bias": [[word(), -3.0], [[draw.randrange(320)], 4.0], [[likely[1], 77], 9.0]],
        "no_repeat_ngram_size": draw.randint(1, 3),
        "min_new_tokens": draw.randint(0, 9),
        "min_length": draw.randint(10, 16),
        "repetition_penalty": draw.choice([0.3, 1.4]),
    }
    chosen = {name: possible[name] for name in draw.sample(sorted(possible), draw.randint(1, 4))}
    limit = draw.choice([{"max_new_tokens": 14}, {"max_length": 22}])
    return chosen | limit | {"eos_token_id": [tiny.EOS, likely[4]]}


def test_greedy_replies_are_those_of_transformers(folder, reference):
    torch, transformers = reference("torch"), reference("transformers")
    theirs = transformers.LlamaForCausalLM.from_pretrained(folder)
    likely, replies = reply(folder, {}, max_tokens=10), set()
    for seed in range(20):
        settings = random_rules(random.Random(seed), likely)
        found = reply(folder, settings)
        theirs.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        assert found == theirs.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist(), settings
        replies.add(tuple(found))
    assert len(replies) > 10


def test_every_setting_of_transformers_is_known(reference):
    config = reference("transformers").GenerationConfig()
    unlisted = {name for name in config.to_dict() if not name.startswith("_")} - {
        *generation_config.INHERITED,
        *generation_config.HARMLESS,
        "transformers_version",
    }
    for name in unlisted:
        assert name in Rules.from_settings(Settings("file", {name: 3})).sampling_refusal
    defaults = Settings("file", config._get_default_generation_params())
    assert Rules.from_settings(defaults) == Rules(max_length=20)


def test_no_run_of_tokens_comes_twice_in_any_row_of_a_batch(folder):
    settings = {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2, "min_new_tokens": 30}
    tiny.write_json(folder / "generation_config.json", settings)
    texts = [[1, 5], [1, 9, 8]]
    for index, piece in lazulite.text.stream_batch(*lazulite.load(folder), texts, max_tokens=30):
        texts[index].append(piece.token)
    for text in texts:
        assert len(set(itertools.pairwise(text))) == len(text) - 1 > 30
        assert len(set(text)) < len(text)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6},
        {"forced_eos_token_id": 0},
        {"exponential_decay_length_penalty": [4, 1.5]},
        {"guidance_scale": 2.0},
        {"watermarking_config": {"bias": 2.0}},
        {"typical_p": 0.9, "do_sample": True},
        {"invented_next_year": 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_an_unsupported_setting_stops_generation_and_nothing_else(settings, folder, tmp_path):
    with pytest.raises(ValueError, match=f"generation_config.json sets {next(iter(settings))} to"):
        reply(folder, settings)
    copy = convert(folder, tmp_path / "copy").path
    assert json.loads((copy / "generation_config.json").read_text()).items() >= settings.items()


def test_settings_that_change_nothing_are_accepted(folder):
    settings = {"num_beams": 1, "typical_p": 0.9, "length_penalty": 2.0, "chat_format": "chatml"}
    settings |= {"_from_model_config": True, "transformers_version": "4.37.0", "pad_token_id": 0}
    assert reply(folder, settings, max_tokens=5) == reply(folder, {}, max_tokens=5)


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": 5}, {"bad_words_ids": [5]}, {"sequence_bias": [[[5], "much"]]}],
    ids=lambda settings: next(iter(settings)),
)
def test_a_malformed_rule_is_named(settings, folder):
    with pytest.raises(ValueError, match=f"sets {next(iter(settings))} to"):
        reply(folder, settings)


def test_rules_that_leave_no_token_are_an_error(folder):
    with pytest.raises(ValueError, match="rules out every next token"):
        reply(folder, {"suppress_tokens": list(range(320))})


def test_the_models_limit_lowers_only_the_default(folder, run):
    settings = {"max_new_tokens": 3, "suppress_tokens": [tiny.EOS]}
    assert len(reply(folder, settings)) == 3
    assert len(reply(folder, settings, max_tokens=512)) == 512
    assert "the model's own limit, 3 tokens" in run("generate", "--model", folder, "-p", "a").stderr
    assert "Reply: 5 tokens" in run("generate", "--model", folder, "-p", "a", "-m", 5).stderr
    assert len(reply(folder, settings | {"max_new_tokens": 600})) == 512
    with pytest.raises(ValueError, match="max_length is 7"):
        reply(folder, {"max_length": 7})


def test_the_models_stop_strings_end_a_reply(tmp_path):
    tiny.write_scripted_model(tmp_path, [b"one", b" tw", b"o three", tiny.EOS])
    tiny.write_json(tmp_path / "generation_config.json", {"stop_strings": " two"})
    assert lazulite.generate(*lazulite.load(tmp_path), "Count") == "one"


def test_config_json_serves_where_there_is_no_generation_config(folder):
    def tokens():
        pieces = lazulite.stream_generate(*lazulite.load(folder), PROMPT * 3, ignore_eos=True)
        return [next(pieces).token for _ in range(3)]

    plain = tokens()
    tiny.edit_json(folder / "config.json", temperature=1.0, top_k=50, max_length=20)
    assert tokens() == plain
    tiny.edit_json(folder / "config.json", suppress_tokens=plain)
    assert not set(tokens()) & set(plain)
    tiny.write_json(folder / "generation_config.json", {})
    assert tokens() == plain
