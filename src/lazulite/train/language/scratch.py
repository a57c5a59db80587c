"""A new model, with a tokenizer that is trained on its data."""

import io
import json
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lazulite.files.atomic import atomic_write
from lazulite.formats import Checkpoint, Settings, TokenizerData
from lazulite.formats.tokenizer_config import SENTENCEPIECE_CLASS
from lazulite.models import LanguageModel
from lazulite.models.untrained import untrained_model
from lazulite.text import Tokenizer
from lazulite.train.language.documents import Documents
from lazulite.train.settings import require_whole
from lazulite.train.task import digest

_LOGGER = logging.getLogger(__name__)
_FIXED_PIECES = 3 + 256  # <unk>, <s>, </s> and the bytes
_COVERAGE = 0.9995
_SAMPLE_BYTES = 20_000_000
_LINE = 1000
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Architecture:
    """The sizes of a new model. By default a head has 32 features, and keys of its own."""

    hidden_size: int = 128
    layers: int = 4
    heads: int | None = None
    kv_heads: int | None = None
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("hidden_size", "layers", "heads", "kv_heads"):
            require_whole(name, getattr(self, name), 1)
        require_whole("vocab_size", self.vocab_size, _FIXED_PIECES + 1)
        if self.hidden_size % (2 * self.query_heads):
            raise ValueError(
                f"--hidden-size {self.hidden_size} does not divide into {self.query_heads} heads "
                "of an even size. Change it, or --heads."
            )
        if self.query_heads % (self.kv_heads or 1):
            raise ValueError(
                f"--kv-heads {self.kv_heads} must divide the {self.query_heads} heads."
            )

    @property
    def query_heads(self) -> int:
        """`heads`, or its default."""
        return self.heads or max(self.hidden_size // 32, 1)


def new_model(
    architecture: Architecture,
    vocabulary: TokenizerData,
    tokenizer: Tokenizer,
    context: int,
    folder: Path,
) -> tuple[LanguageModel, Checkpoint]:
    """A model with random weights, and the settings and the tokenizer to save it with."""
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model, settings = untrained_model(
        vocab_size=tokenizer.vocab_size,
        hidden_size=architecture.hidden_size,
        layers=architecture.layers,
        heads=architecture.query_heads,
        kv_heads=architecture.kv_heads or architecture.query_heads,
        context=context,
        special_tokens=special,
    )
    # A small model that always takes its best token soon repeats itself.
    generation = Settings("generation", special | {"do_sample": True, "temperature": 0.8})
    return model, Checkpoint(folder, settings, generation, {}, vocabulary)


def train_tokenizer(documents: Documents, vocab_size: int | None, cache: Path) -> TokenizerData:
    """A sentencepiece tokenizer that spells any text exactly. It is kept in `cache`."""
    makings = json.dumps([documents.fraction, documents.seed, vocab_size])
    path = cache / f"{digest(documents.digest, makings).partition(':')[2]}.model"
    if not path.exists():
        serialized = _train_sentencepiece(documents, vocab_size)
        cache.mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(serialized)
    config = {
        "tokenizer_class": SENTENCEPIECE_CLASS,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "add_bos_token": True,
        "add_prefix_space": False,
        "legacy": False,
    }
    if documents.has_rows and any("messages" in row for _, row in documents.rows()):
        config["chat_template"] = _CHAT_TEMPLATE
    return TokenizerData(path, "sentencepiece", path.read_bytes(), Settings(str(path), config))


def _train_sentencepiece(documents: Documents, vocab_size: int | None) -> bytes:
    from sentencepiece import SentencePieceTrainer

    stride = math.ceil(documents.path.stat().st_size / _SAMPLE_BYTES)
    lines = [line for index, line in enumerate(_lines(documents)) if index % stride == 0]
    letters = Counter("".join(lines))
    if not any(line.strip() for line in lines):
        raise ValueError(f"{documents.path} has no text to train on.")
    # Rarer letters than these are spelled as bytes.
    total, covered, needed = letters.total(), 0, _FIXED_PIECES + 1
    for _, count in letters.most_common():
        needed += covered < _COVERAGE * total
        covered += count
    if vocab_size is None:
        # About a piece for each thousand characters gives most pieces enough examples.
        suited = min(max(total * stride / 1000, 512), 8192)
        vocab_size = max(2 ** round(math.log2(suited)), 2 ** needed.bit_length())
    elif vocab_size < needed:
        raise ValueError(
            f"--vocab-size {vocab_size} is too small for the bytes and the letters of "
            f"{documents.path}. Give at least {needed}."
        )
    _LOGGER.info("Training a tokenizer of up to %s pieces.", f"{vocab_size:,}")
    model = io.BytesIO()
    try:
        SentencePieceTrainer.Train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=_COVERAGE,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            # A prompt then has the tokens that it has at the start of a line in the data.
            add_dummy_prefix=False,
            num_threads=1,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise ValueError(f"No tokenizer could be trained on {documents.path}: {error}") from None
    return model.getvalue()


def _lines(documents: Documents) -> Iterator[str]:
    """In lengths that sentencepiece does not skip."""
    for text in _texts(documents):
        for line in text.encode(errors="ignore").decode().split("\n"):
            yield from (line[start : start + _LINE] for start in range(0, len(line), _LINE))


def _texts(documents: Documents) -> Iterator[str]:
    if not documents.has_rows:
        yield from documents.blocks()
        return
    for _, row in documents.rows():
        if "messages" in row:
            yield from (f"{turn['role']}:\n{turn.get('content', '')}" for turn in row["messages"])
        else:
            yield from (row[name] for name in ("prompt", "completion", "text") if name in row)
