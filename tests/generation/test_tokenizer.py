import random

import pytest
import sentencepiece
import tokenizers
from generation import tiny
from generation.tiny import BOS, EOS

from lazulite.formats import read_tokenizer
from lazulite.text import Tokenizer
from lazulite.text.tokenizer import Detokenizer

MESSAGES = [{"role": "user", "content": "Hi"}]


def opened(folder):
    return Tokenizer(read_tokenizer(folder))


def write_sentencepiece(folder, **config):
    (folder / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    tiny.write_json(folder / "tokenizer_config.json", {"chat_template": tiny.TEMPLATE} | config)
    return folder


def write_converted_sentencepiece(folder):
    """A tokenizer.json as LLaMA 2 and TinyLlama have it."""
    names = [*tiny.SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aehknot", "▁t", "▁▁"]
    vocabulary = {name: token for token, name in enumerate(names)}
    merges = [("▁", "t"), ("▁", "▁")]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps, decoders = tokenizers.normalizers, tokenizers.decoders
    library.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    library.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    library.add_special_tokens(tiny.SPECIALS)
    library.post_processor = tiny.byte_level_tokenizer().post_processor
    tiny.write_tokenizer(folder)
    library.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(params=[tiny.write_tokenizer, write_sentencepiece, write_converted_sentencepiece])
def tokenizer(request, tmp_path):
    return opened(request.param(tmp_path))


def texts():
    generator = random.Random(0)
    parts = [
        " ",
        "  ",
        "the",
        "n",
        "!=",
        ",",
        "?",
        "\n",
        "\t",
        "é",
        "€",
        "日本",
        "🙂",
        "\ufffd",
        "'s",
    ]
    yield from ["n != 0 , ok ?", "  leading", "trailing  ", " ", "\n the"]
    for _ in range(200):
        yield "".join(generator.choices(parts, k=generator.randint(1, 10)))


def test_streamed_pieces_join_to_exactly_the_text(tokenizer):
    for text in texts():
        tokens = tokenizer.encode(text)
        detokenizer = Detokenizer(tokenizer)
        assert "".join(map(detokenizer.add, tokens)) == text
        assert detokenizer.finish() == ""
        assert tokenizer.decode(tokens) == "<s>" + text


def test_a_continuation_keeps_its_leading_space(tokenizer):
    prompt, whole = tokenizer.encode("the"), tokenizer.encode("the the")
    assert "".join(map(Detokenizer(tokenizer, prompt).add, whole[len(prompt) :])) == " the"


def test_a_character_split_over_tokens_is_held_back(tmp_path):
    pieces = [bytes.fromhex(piece) for piece in ("35 20 E2", "82", "AC 20 6F 6B")]
    tokenizer = opened(tiny.write_tokenizer(tmp_path, pieces))
    tokens = [tiny.byte_level_tokenizer(pieces).token_to_id(tiny.spelled(p)) for p in pieces]
    assert list(map(Detokenizer(tokenizer).add, tokens)) == ["5 ", "", "€ ok"]
    assert tokenizer.decode(tokens[:2]) == "5 \ufffd"


def test_any_tokens_decode_as_the_library_decodes_them(tmp_path):
    tokenizer, library = opened(tiny.write_tokenizer(tmp_path)), tiny.byte_level_tokenizer()
    generator = random.Random(1)
    for _ in range(300):
        tokens = generator.choices(range(270), k=12)
        assert tokenizer.decode(tokens, skip_special_tokens=True) == library.decode(tokens)


def test_a_word_level_tokenizer_decodes_with_spaces(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "go": 1, "on": 2}, "?"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = opened(tmp_path)
    assert tokenizer.decode(tokenizer.encode("go on on")) == "go on on"


def test_there_is_one_bos(tokenizer):
    for tokens in (
        tokenizer.encode("Hi"),
        tokenizer.encode("<s>Hi"),
        tokenizer.apply_chat_template(MESSAGES),
        tokenizer.encode(tokenizer.render_chat(MESSAGES)),
    ):
        assert (tokens[0], tokens.count(BOS)) == (BOS, 1)
    assert BOS not in tokenizer.encode("Hi", add_special_tokens=False)
    assert tokenizer.apply_chat_template(MESSAGES).count(EOS) == 1


def test_bos_can_be_switched_off(tmp_path):
    assert BOS not in opened(write_sentencepiece(tmp_path, add_bos_token=False)).encode("Hi")


def test_sentencepiece_encodes_as_its_library_does(tmp_path):
    tokenizer = opened(write_sentencepiece(tmp_path))
    library = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in texts():
        assert tokenizer.encode(text) == library.encode(text, add_bos=True)
    word = library.encode("the")
    assert tokenizer.encode("the</s><s>the") == [BOS, *word, EOS, BOS, *word]


def test_sentencepiece_encodes_as_transformers_does(tmp_path, reference):
    added = {"320": {"content": "<|user|>", "special": True}}
    write_sentencepiece(
        tmp_path, legacy=False, tokenizer_class="LlamaTokenizer", added_tokens_decoder=added
    )
    theirs, ours = (
        reference("transformers").AutoTokenizer.from_pretrained(tmp_path),
        opened(tmp_path),
    )
    for text in ["the fox</s>the dog", "<s>the <|user|> sky\n€ 12", "Why is<|user|>blue?"]:
        assert ours.encode(text, False) == theirs.encode(text, add_special_tokens=False)


def test_older_folders_name_their_tokens_in_other_files(tmp_path):
    write_sentencepiece(tmp_path)
    tiny.write_json(tmp_path / "added_tokens.json", {"<|end|>": 320})
    tiny.write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<|end|>"}})
    tokenizer = opened(tmp_path)
    assert (tokenizer.eos_token_ids, tokenizer.vocab_size) == ({320}, 321)
    assert tokenizer.encode("<|end|>") == [BOS, 320]


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    library = tiny.byte_level_tokenizer()
    library.enable_truncation(4)
    library.enable_padding(length=64)
    library.save(str(tmp_path / "tokenizer.json"))
    assert len(opened(tmp_path).encode("x" * 20)) == 21


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(ValueError, match="half of a character"):
        opened(write_sentencepiece(tmp_path)).encode("a\ud83d")
    for damaged in (b"", tiny.sentencepiece_model()[:1001]):
        (tmp_path / "tokenizer.model").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"tokenizer\.model is not a valid sentencepiece"):
            opened(tmp_path)


def test_the_template_is_found_wherever_it_is_kept(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert opened(tiny.write_tokenizer(tmp_path, chat_template=named)).render_chat([]) == "plain"
    tiny.write_tokenizer(tmp_path, chat_template=None)
    with pytest.raises(ValueError, match="has no chat template"):
        opened(tmp_path).render_chat(MESSAGES)
    (tmp_path / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbfA\r\n{{ messages[0].content }}\r\n"
    )
    assert opened(tmp_path).render_chat(MESSAGES) == "A\nHi"


def test_templates_render_as_in_transformers(tmp_path, reference):
    template = """{{- bos_token }}{% set state = namespace(count=0) %}
    {% for message in messages %}
        {% if message.role == 'system' %}{% continue %}{% endif %}
        {% set state.count = state.count + 1 %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
        {{ message | tojson(indent=2) }}
    {% endfor %}
    {{ state.count }} {{ tools is none }} {{ mood }} {{ strftime_now('%%') }} {{ missing }}
    {% if add_generation_prompt %}{{ eos_token }}{% endif %}
"""
    tiny.write_tokenizer(tmp_path, chat_template=template)
    theirs = reference("transformers").PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [{"role": "system", "content": ""}, {"role": "user", "content": "<é> & 'x'"}]
    for prompted in (True, False):
        options = {"add_generation_prompt": prompted, "mood": "calm"}
        expected = theirs.apply_chat_template(messages, tokenize=False, **options)
        assert opened(tmp_path).render_chat(messages, **options) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses .*: Roles must alternate"),
        ("\n{% for %}", "not valid at line 2"),
        ("{{ 1 // 0 }}", "template failed: .*by zero"),
        ("{{ messages.__class__.__name__ }}", "template failed: .*unsafe"),
        ("{{ messages.clear() }}", "template failed: .*unsafe"),
    ],
)
def test_a_failing_template_is_a_value_error(template, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        opened(tiny.write_tokenizer(tmp_path, chat_template=template)).render_chat(MESSAGES)
