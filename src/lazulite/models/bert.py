"""BERT, and RoBERTa and XLM-RoBERTa, which count positions otherwise and rename the classifier."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, TokenizerData, tokenizer_config
from lazulite.models.bert_gguf import CLASSIFIER, BertInGGUF
from lazulite.models.encoder import (
    OLDEST_ACTIVATION,
    Encoder,
    Packing,
    attend_within_texts,
    refuse_own_code,
)
from lazulite.models.layers.feed_forward import Activation, read_activation
from lazulite.models.spelling import Dropped, Renamed, Rule, Tensors

_PRETRAINING = ("ForMaskedLM", "ForPreTraining")


@dataclass(frozen=True)
class BertConfig:
    """The settings of config.json. `labels` are the classifier's, if there is one."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    type_vocab_size: int
    layer_norm_eps: float
    labels: tuple[str, ...]

    @classmethod
    def read(cls, settings: Settings) -> "BertConfig":
        config = cls(
            vocab_size=settings.integer("vocab_size", 30522, most=2**22),
            hidden_size=settings.integer("hidden_size", 768, most=2**16),
            intermediate_size=settings.integer("intermediate_size", 3072, most=2**20),
            num_hidden_layers=settings.integer("num_hidden_layers", 12, most=1024),
            num_attention_heads=settings.integer("num_attention_heads", 12),
            max_position_embeddings=settings.integer("max_position_embeddings", 512, most=2**22),
            type_vocab_size=settings.integer("type_vocab_size", 2, most=2**16),
            layer_norm_eps=settings.number("layer_norm_eps", 1e-12),
            labels=_labels(settings),
        )
        if config.hidden_size % config.num_attention_heads:
            raise settings.error("num_attention_heads", "it must divide hidden_size")
        if settings.flag("is_decoder", False):
            raise settings.error("is_decoder", "only false is supported")
        return config


class SmallTable(nn.Embedding):
    """As a subclass it is never quantized, which would save little and touch every token."""


class SmallLinear(nn.Linear):
    """The same, for a classifier."""


def _holding(**parts: Any) -> nn.Module:
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


class Output(nn.Module):
    """A projection that is added to a layer's input, and the norm of that sum."""

    def __init__(self, input_dims: int, config: BertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(input_dims, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def __call__(self, y: mx.array, x: mx.array) -> mx.array:
        return self.LayerNorm(self.dense(y) + x)


class Block(nn.Module):
    """Attention over the whole text and then a feed-forward network, each before a norm."""

    def __init__(self, config: BertConfig, activation: Activation) -> None:
        super().__init__()
        dims, wide = config.hidden_size, config.intermediate_size
        self.heads, self.activation = config.num_attention_heads, activation
        projections = {role: nn.Linear(dims, dims) for role in ("query", "key", "value")}
        self.attention = _holding(self=_holding(**projections), output=Output(dims, config))
        self.intermediate = _holding(dense=nn.Linear(dims, wide))
        self.output = Output(wide, config)

    def make_cache(self) -> None:
        return None

    def __call__(self, x: mx.array, packing: Packing | None) -> mx.array:
        own = self.attention.self
        mixed = attend_within_texts(own.query(x), own.key(x), own.value(x), self.heads, packing)
        x = self.attention.output(mixed, x)
        return self.output(self.activation(self.intermediate.dense(x)), x)


class Prefixed:
    """Files of a model with a head put `prefix` before the names of all but the classifier."""

    def __init__(self, prefix: str, has_head: bool) -> None:
        self.prefix, self.has_head = f"{prefix}.", has_head

    def read(self, tensors: Tensors) -> Tensors:
        return ((name.removeprefix(self.prefix), tensor) for name, tensor in tensors)

    def write(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            is_inner = self.has_head and not name.startswith("classifier.")
            yield self.prefix * is_inner + name, tensor


class Bert(Encoder):
    """Learned positions, and blocks that normalize after each residual sum.

    Attributes:
        class_name: What the names of its classes begin with in transformers.
        prefix: What they put before the encoder's tensors, if they have a head.
        first_position: The row of the position table that a text's first token takes.
    """

    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    gguf = BertInGGUF()
    neutral_settings: ClassVar = {"position_embedding_type": "absolute"}
    # Left by the programs that first trained these models, or read by the pipeline.
    harmless_settings = (
        *("directionality", "pooler_*", "layerdrop", "output_*", "language"),
        *("embedding_size", "emb_size", "pre_trained", "*matryoshka*"),
        *("sentence_transformers", OLDEST_ACTIVATION),
    )
    class_name: ClassVar[str] = "Bert"
    prefix: ClassVar[str] = "bert"
    usual_pad: ClassVar[int] = 0

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        if self.is_built_in():
            refuse_own_code(settings)
        self.config = config = BertConfig.read(settings)
        self.pad, self.first_position = _pad(settings, self.usual_pad), 0
        dims, activation = config.hidden_size, read_activation(settings, default="gelu")
        self.embeddings = _holding(
            word_embeddings=nn.Embedding(config.vocab_size, dims),
            position_embeddings=SmallTable(config.max_position_embeddings, dims),
            token_type_embeddings=SmallTable(config.type_vocab_size, dims),
            LayerNorm=nn.LayerNorm(dims, eps=config.layer_norm_eps),
        )
        layers = [Block(config, activation) for _ in range(config.num_hidden_layers)]
        self.encoder = _holding(layer=layers)
        if self.labels:
            self.add_classifier(SmallLinear(dims, dims), SmallLinear(dims, len(self.labels)))

    def add_classifier(self, dense: nn.Module, output: nn.Module) -> None:
        self.pooler, self.classifier = _holding(dense=dense), output

    def embed(self, tokens: mx.array, types: mx.array | None = None) -> mx.array:
        if (length := tokens.shape[-1]) > self.context_length:
            raise ValueError(f"The model has {self.context_length:,} positions, not {length:,}.")
        tables = self.embeddings
        words = self.fixed_for_padding(tables.word_embeddings(tokens), tokens).astype(mx.float32)
        kinds = tables.token_type_embeddings(mx.array(0) if types is None else types)
        x: mx.array = tables.LayerNorm(words + kinds + self.positions(tokens))
        return x.astype(tables.LayerNorm.weight.dtype)

    def positions(self, tokens: mx.array) -> mx.array:
        vectors: mx.array = self.embeddings.position_embeddings(mx.arange(tokens.shape[-1]))
        return vectors

    def fixed_for_padding(self, vectors: mx.array, tokens: mx.array) -> mx.array:
        """As in PyTorch, the row of the padding token gets no gradient."""
        return mx.where((tokens == self.pad)[..., None], mx.stop_gradient(vectors), vectors)

    @property
    def blocks(self) -> list[nn.Module]:
        layers: list[nn.Module] = self.encoder.layer
        return layers

    def head(self, x: mx.array) -> mx.array:
        logits: mx.array = self.classifier(mx.tanh(self.pooler.dense(x)))
        return logits

    @property
    def context_length(self) -> int:
        """The most tokens that a text may have."""
        return int(self.config.max_position_embeddings) - self.first_position

    def spelling(self) -> Sequence[Rule]:
        return [Prefixed(self.prefix, has_head=bool(self.labels))]

    def other_spellings(self) -> Sequence[Rule]:
        # Only pretraining uses the heads that predict words, and only a classifier the pooler.
        unused = ("cls", "lm_head", "position_ids", "token_type_ids")
        return [
            Dropped(*unused, *(() if "pooler" in self else ("pooler",))),
            Renamed("LayerNorm.gamma", "LayerNorm.weight"),
            Renamed("LayerNorm.beta", "LayerNorm.bias"),
        ]

    def stored_settings(self) -> dict[str, Any]:
        name = self.class_name + (CLASSIFIER if self.labels else "Model")
        return {**super().stored_settings(), "architectures": [name]}

    @classmethod
    def overrule_tokenizer(cls, data: TokenizerData) -> TokenizerData:
        values = {**data.config.values, "clean_up_tokenization_spaces": False}  # None decodes.
        values["tokenizer_class"] = values.get("tokenizer_class") or f"{cls.class_name}Tokenizer"
        config = Settings(data.config.origin, values)
        if tokenizer_config.class_name(config) != tokenizer_config.WORD_PIECE_CLASS:
            # Models that were distilled from BERT keep these, and other classes ignore them.
            values = {key: v for key, v in values.items() if key not in tokenizer_config.CASING}
        return replace(data, config=Settings(config.origin, values))


class Roberta(Bert):
    """Positions are counted from the one after the padding token's id, and skip that token."""

    model_types: ClassVar[tuple[str, ...]] = ("roberta",)
    gguf = Bert.gguf
    class_name = "Roberta"
    prefix = "roberta"
    usual_pad = 1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.first_position = self.pad + 1
        if not 0 < self.first_position < self.config.max_position_embeddings:
            raise settings.error("pad_token_id", "positions are counted from it, and none is left")

    def add_classifier(self, dense: nn.Module, output: nn.Module) -> None:
        self.classifier = _holding(dense=dense, out_proj=output)

    def positions(self, tokens: mx.array) -> mx.array:
        counts = (tokens != self.pad).astype(mx.int32)
        rows = self.pad + counts * mx.cumsum(counts, -1)
        return self.fixed_for_padding(self.embeddings.position_embeddings(rows), tokens)

    def head(self, x: mx.array) -> mx.array:
        logits: mx.array = self.classifier.out_proj(mx.tanh(self.classifier.dense(x)))
        return logits


class XLMRoberta(Roberta):
    """RoBERTa with a tokenizer for a hundred languages."""

    model_types = ("xlm-roberta",)
    gguf = Bert.gguf
    class_name = "XLMRoberta"


def _labels(settings: Settings) -> tuple[str, ...]:
    """The names of the classifier's outputs, if `architectures` asks for one."""
    heads = set(re.findall(r"For[A-Z]\w+|LMHeadModel", str(settings.get("architectures"))))
    if heads - {CLASSIFIER, *_PRETRAINING}:
        raise settings.error("architectures", f"the only head that is supported is {CLASSIFIER}")
    if CLASSIFIER not in heads:
        return ()
    named = settings.section("id2label").values
    count = len(named) or settings.integer("num_labels", 2, most=2**16)
    return tuple(str(named.get(str(label), f"LABEL_{label}")) for label in range(count))


def _pad(settings: Settings, usual: int) -> int:
    """The id of the padding token, or -1 if the settings say that there is none."""
    pad = settings.values.get("pad_token_id", usual)
    if pad is not None and (type(pad) is not int or pad < 0):
        raise settings.error("pad_token_id", "it must be a token id")
    return -1 if pad is None else pad
