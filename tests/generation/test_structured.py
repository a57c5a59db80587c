import json
import random
import re

import jsonschema
import pytest
import tokenizers
from generation import tiny
from generation.schemas import random_schema

import lazulite
from lazulite.engine import Engine
from lazulite.text import Chat, stream_batch
from lazulite.text.grammars import embedded_schema
from lazulite.text.masks import GrammarMask
from lazulite.text.reply import Reply

WORDS = [b'":', b'",', b'{"', b'"}', b"  ", b" a", b"ab", b"\xe6\x97", b"\xff\xfe", b"}\n", b"12"]
PERSON = {
    "type": "object",
    "properties": {"favourite_colour": {"enum": ["red", "blue"]}, "age": {"$ref": "#/$defs/age"}},
    "required": ["favourite_colour", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}},
}


def write_trained_tokenizer(folder, model, trainer, pre_tokenizer, decoder):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    printable = "".join(map(chr, range(32, 127)))
    tokenizer.train_from_iterator([*tiny.CORPUS, printable], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=["bytes", "sentencepiece", "unigram", "no end token"])
def pair(request, tmp_path_factory):
    """A random model with each kind of tokenizer."""
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    tiny.write_tokenizer(folder, WORDS)
    if request.param == "sentencepiece":
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    elif request.param == "unigram":
        trainer = tokenizers.trainers.UnigramTrainer(
            vocab_size=200, special_tokens=tiny.SPECIALS, unk_token="<unk>", show_progress=False
        )
        spaces = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        write_trained_tokenizer(folder, tokenizers.models.Unigram(), trainer, *spaces)
    model, tokenizer = lazulite.load(folder)
    if request.param == "no end token":
        tokenizer.eos_token_ids = set()
    return model, tokenizer


def replies(pair, count=3, **options):
    """The text and the last piece of each of several sampled replies to an empty text."""
    options = {"temp": 1.0, "seed": 0, "max_tokens": 60} | options
    pieces = [[] for _ in range(count)]
    for index, piece in stream_batch(*pair, [[tiny.BOS]] * count, **options):
        pieces[index].append(piece)
    return [("".join(piece.text for piece in own), own[-1]) for own in pieces]


def test_a_reply_that_stops_fits_its_random_schema(pair):
    chance, stopped, tokenizer = random.Random(pair[1].vocab_size), 0, pair[1]
    tokens = range(tokenizer.vocab_size)
    closing = {t: 4.0 for t in tokens if set(tokenizer.token_bytes(t)) & set(b'"]},')}
    engine, asked = Engine(pair[0]), {}
    for seed in range(30):
        schema = random_schema(chance)
        try:
            reply = Reply(
                tokenizer,
                [tiny.BOS],
                json_schema=schema,
                max_tokens=70,
                temp=1.5,
                seed=seed,
                logit_bias=closing | {tiny.EOS: 6.0},
                stop=chance.choice([(), ['"', "}", "1", ","], ["</s>", "<unk>"]]),
                ignore_eos=chance.random() < 0.2,
            )
        except ValueError as error:
            assert "cannot be enforced" in str(error)
            continue
        asked[engine.add(reply.request)] = schema, reply, []
    while engine.busy:
        for request in engine.step():
            _, reply, pieces = asked[request]
            # A vocabulary with no bytes cannot spell every constant.
            if request.error is None or tokenizer.vocab_size > 256:
                pieces += reply.new_pieces(engine)
    for schema, _, pieces in asked.values():
        if pieces and pieces[-1].finish_reason == "stop":
            jsonschema.validate(json.loads("".join(piece.text for piece in pieces)), schema)
            stopped += 1
    assert stopped > 10


@pytest.mark.parametrize(
    ("option", "source", "pattern"),
    [
        ("regex", r" the [a-f]{3}/(yes|no)\.", None),
        ("regex", r"is </s>[0-9]{1,3}", None),
        ("regex", "", None),
        ("grammar", 'start: "(" start ")" | /[xy]/', r"(\(*)[xy]\)*"),
        ("grammar", 'root ::= item ("," item)?\nitem ::= [a-c] | "no"', "([a-c]|no)(,([a-c]|no))?"),
    ],
)
def test_expressions_and_grammars_hold_with_every_tokenizer(pair, option, source, pattern):
    for text, last in replies(pair, **{option: source}):
        assert re.fullmatch(pattern or source, text)
        assert last.finish_reason == "stop"


def test_no_reply_has_a_day_that_the_calendar_lacks(loaded):
    mask = GrammarMask(loaded[1], f"start: {embedded_schema({'format': 'date'})}")
    days = [f"{year:04}-02-29" for year in range(2401)]
    days += [f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)]
    for day in days:
        is_real = jsonschema.FormatChecker().conforms(day, "date")
        assert mask.is_whole([], json.dumps(day).encode()) == is_real, day


def test_a_model_that_loves_whitespace_still_ends(loaded):
    spaces = {token: 50.0 for space in " \n\t" for token in loaded[1].encode(space, False)}
    for text, last in replies(loaded, json_schema=PERSON, logit_bias=spaces, max_tokens=400):
        jsonschema.validate(json.loads(text), PERSON)
        assert last.finish_reason == "stop"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": {"type": "integer"}}}, r'{"a": 1, "b": "\n"}', r'{"\u0061": "x"}'),
        ({"type": "integer", "maximum": 2**63 - 1}, "123456789", str(2**63)),
        ({"exclusiveMaximum": 1}, "0.999", "0." + "9" * 20),
        ({"exclusiveMinimum": 0, "multipleOf": 0.25}, "0.25", "0.3"),
        ({"exclusiveMinimum": 0}, "0.001", "0." + "0" * 400 + "1"),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"2023-02-29T10:00:00Z"'),
        ({"pattern": r"^\D[\W]$"}, '"é+"', '"éé"'),
        ({"pattern": r"^[\w\W][^\d]$"}, '"éé"', '"é٣"'),
        ({"uniqueItems": False, "maxItems": 2}, "[1,\n  1]", "[1, 1, 1]"),
    ],
)
def test_other_spellings_do_not_get_past_a_schema(loaded, schema, good, bad):
    mask = GrammarMask(loaded[1], f"start: {embedded_schema(schema)}")
    assert (mask.is_whole([], good.encode()), mask.is_whole([], bad.encode())) == (True, False)


def test_forced_tokens_are_guessed_and_change_nothing(loaded):
    [(guessed, last)] = replies(loaded, 1, json_schema=PERSON, max_tokens=200)
    [(plain, plain_last)] = replies(loaded, 1, json_schema=PERSON, max_tokens=200, speculate="off")
    assert (guessed, plain_last.accepted_tokens) == (plain, 0)
    assert last.accepted_tokens >= 15


def test_a_stop_string_counts_only_where_the_text_before_it_is_whole(pair):
    [(text, last)] = replies(pair, 1, regex="a;ab;(ab;abab)?", stop=["b;a", "a;"], ignore_eos=True)
    assert (text, last.stop_string) == ("a;ab;ab;abab", None)
    [(text, last)] = replies(pair, 1, regex="a;ab;a(b;abab)?", stop="b;a", ignore_eos=True)
    assert (text, last.stop_string, last.finish_reason) == ("a;ab;a", "b;a", "stop")


def test_a_grammar_names_special_tokens_and_embeds_schemas(loaded):
    model, tokenizer = loaded
    grammar = f"start: /[a-z]{{2}}/ <unk> call <[{tiny.BOS}]>\ncall: {embedded_schema(PERSON)}"
    reply, engine = Reply(tokenizer, [5], grammar=grammar, show_special=True), Engine(model)
    engine.add(reply.request)
    while engine.busy:
        engine.step()
    text = "".join(piece.text for piece in reply.new_pieces(engine))
    jsonschema.validate(json.loads(re.fullmatch("(?s)[a-z]{2}<unk>(.*)<s>", text)[1]), PERSON)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"items": {"minProperties": 2}}}, "repeating a key"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": {"multipleOf": 0.1}}, "multipleOf 0.1"),
        ({"json_schema": {"pattern": "[[:alpha:]]"}}, "do not agree"),
        ({"json_schema": {"required": list(map(str, range(28_000)))}}, "within 2 seconds"),
        ({"json_schema": False}, "Unsatisfiable"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be an object"),
        ({"json_schema": '{"items":' * 50 + "{}" + "}" * 50}, "nested more than 48"),
        ({"json_schema": {"enum": [[2**53 + 1]]}}, "whole number beyond"),
        ({"json_schema": {"title": "x" * 300_000}}, "the limit is 262,144"),
        ({"regex": "a("}, "unclosed group"),
        ({"regex": "(" * 2000 + ")" * 2000}, "cannot be enforced"),
        ({"regex": "a{20000}"}, "dictates more than"),
        ({"grammar": f"start: /{'a?' * 3000}/"}, "the limit is 4,096"),
        ({"grammar": "".join(f"A{n}: A{n + 1}+\n" for n in range(600))}, "600 terminals"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "1,001 prop"),
        ({"regex": "a", "grammar": "b"}, "only one"),
        ({"grammar": "start: other"}, "unknown name"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "cannot be enforced"),
        ({"grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, '"not"'),
        ({"grammar": "root ::= ("}, "not valid GBNF"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(loaded, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        lazulite.stream_generate(*loaded, "Hi", **options)
    assert len(str(caught.value)) < 500


def test_a_long_chain_of_references_does_not_overflow_the_stack(loaded):
    chain = {f"a{n}": {"$ref": f"#/$defs/a{n + 1}"} for n in range(6000)}
    schema = {"$ref": "#/$defs/a0", "$defs": chain | {"a6000": {"const": 7}}}
    assert lazulite.generate(*loaded, "Hi", json_schema=schema) == "7"


def test_each_turn_of_a_chat_is_held_to_the_format(loaded):
    chat = Chat(*loaded, regex="yes|no", temp=1.0)
    assert {chat.send("Well?") for _ in range(3)} <= {"yes", "no"}


def test_the_commands_take_formats_logprobs_and_a_draft(run, folder, tmp_path):
    def answer(*flags):
        return json.loads(run("generate", "--model", folder, "-p", "Hi", "--json", *flags).stdout)

    (file := tmp_path / "schema.json").write_text(json.dumps(PERSON))
    report = answer("--json-schema", file, "--logprobs", 2)
    jsonschema.validate(json.loads(report["text"]), PERSON)
    assert "".join(entry["token"] for entry in report["logprobs"]) == report["text"]
    assert {len(entry["top_logprobs"]) for entry in report["logprobs"]} == {2}
    assert answer("--json-schema", json.dumps(PERSON))["text"] == report["text"]
    assert answer("--grammar", 'root ::= "ok"')["text"] == "ok"
    assert answer("-m", 3, "--logit-bias", "100=99")["tokens"] == [100] * 3

    drafted, plain = (
        answer("-m", 20, "--draft-model", folder),
        answer("-m", 20, "--speculate", "off"),
    )
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["accepted_tokens"] > plain["accepted_tokens"] == 0

    chat = run("chat", "--model", folder, "--regex", "ok", "--logprobs", 1, stdin="Hi\nHo\n")
    assert (chat.stdout, chat.stderr.count("'k'")) == ("ok\nok\n", 2)

    other = tiny.write_model(tmp_path / "other")
    (other / "tokenizer.json").unlink()
    (other / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    tiny.write_tokenizer(folder, WORDS)
    for flags, message in [
        (["--draft-model", other], "another vocabulary"),
        (["--draft-model", folder, "--speculate", "off"], "cannot go with"),
        (["--json-schema", tmp_path / "absent.json"], "absent.json"),
        (["--regex", "a", "--json-schema", "{}"], "only one of"),
    ]:
        refused = run("generate", "--model", folder, "-p", "Hi", *flags)
        assert refused.exit_code
        assert message in refused.stderr
