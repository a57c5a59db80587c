"""BERT, and RoBERTa and XLM-RoBERTa, which count positions otherwise and rename the classifier."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings, Tensor, TokenizerData, tokenizer_config
from lazulite.formats.gguf.keys import SIZE_KEYS
from lazulite.formats.gguf.pooling import POOLING_KEY, RANK
from lazulite.models.base import LanguageModel
from lazulite.models.encoder import (
    OLDEST_ACTIVATION,
    Encoder,
    Packing,
    attend_within_texts,
    refuse_own_code,
)
from lazulite.models.gguf_spelling import GGUFSpelling
from lazulite.models.layers.feed_forward import Activation, read_activation
from lazulite.models.spelling import Changed, Dropped, Renamed, Rule, Tensors

_CLASSIFIER = "ForSequenceClassification"
_PRETRAINING = ("ForMaskedLM", "ForPreTraining")
_POSITIONS = "position_embeddings.weight"

_log = logging.getLogger(__name__)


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


class BertInGGUF(GGUFSpelling):
    """One architecture holds the three families, with positions that start at the first row."""

    architectures: ClassVar = {"bert": "bert"}
    names: ClassVar = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "encoder.layer.{}.attention.self.query": "blk.{}.attn_q",
        "encoder.layer.{}.attention.self.key": "blk.{}.attn_k",
        "encoder.layer.{}.attention.self.value": "blk.{}.attn_v",
        "encoder.layer.{}.attention.output.dense": "blk.{}.attn_output",
        "encoder.layer.{}.attention.output.LayerNorm": "blk.{}.attn_output_norm",
        "encoder.layer.{}.intermediate.dense": "blk.{}.ffn_up",
        "encoder.layer.{}.output.dense": "blk.{}.ffn_down",
        "encoder.layer.{}.output.LayerNorm": "blk.{}.layer_output_norm",
        **dict.fromkeys(("pooler.dense", "classifier.dense"), "cls"),
        **dict.fromkeys(("classifier", "classifier.out_proj"), "cls.output"),
    }
    float32 = (_POSITIONS, "token_type_embeddings.weight")
    neutral_keys: ClassVar = {"attention.causal": False, POOLING_KEY: RANK}
    harmless_keys = ("classifier.output_labels",)

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        config: dict[str, Any] = {ours: keys.integer(key) for ours, key in SIZE_KEYS.items()}
        heads = config["num_attention_heads"]
        for key, only in (
            ("head_count_kv", heads),
            *self._head_sizes(config["hidden_size"], heads),
        ):
            if keys.integer(f"attention.{key}", only) != only:
                raise keys.error(f"attention.{key}", f"only {only} is supported")
        for name, table in (("vocab_size", "token_embd"), ("type_vocab_size", "token_types")):
            if (matrix := tensors.get(f"{table}.weight")) is None:
                raise ValueError(f"{keys.origin} lacks the matrix {table}.weight.")
            config[name] = matrix.size // config["hidden_size"]
        config |= {"model_type": "bert", "architectures": ["BertModel"], "pad_token_id": None}
        config["layer_norm_eps"] = keys.number("attention.layer_norm_epsilon")
        if (output := tensors.get("cls.output.weight")) is None:
            return config
        if "cls.weight" not in tensors:
            raise ValueError(
                f"{keys.origin} lacks cls.weight, which llama.cpp's converter drops from a BERT "
                "cross-encoder, so its scores would be wrong. Use the model's own folder."
            )
        count = output.size // config["hidden_size"]
        return config | {"architectures": [f"Bert{_CLASSIFIER}"], "num_labels": count}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        assert isinstance(model, Bert)
        config, settings = model.config, model.settings
        if read_activation(settings, default="gelu") not in (nn.gelu, nn.gelu_approx):
            raise settings.error("hidden_act", "llama.cpp would use GELU. Convert to a folder")
        keys = {
            **{key: getattr(config, ours) for ours, key in SIZE_KEYS.items()},
            "context_length": model.context_length,
            "attention.layer_norm_epsilon": config.layer_norm_eps,
            "attention.causal": False,
        }
        if not model.labels:
            return keys
        if config.type_vocab_size > 1:
            _log.warning(
                "llama.cpp does not tell the two texts of a pair apart by their token types, so "
                "its scores from this file will differ from the model's. Lazulite's will not."
            )
        return keys | {POOLING_KEY: RANK, "classifier.output_labels": list(model.labels)}

    def metadata_of(self, model: LanguageModel) -> dict[str, Any]:
        return {
            "general.architecture": "bert",
            **{f"bert.{key}": value for key, value in self.write_settings(model).items()},
            "tokenizer.ggml.token_type_count": model.config.type_vocab_size,
        }

    def architecture(self, model: LanguageModel) -> str:
        return "bert"

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        assert isinstance(model, Bert)
        dims, first = model.config.hidden_size, model.first_position
        return [
            Changed(_POSITIONS, read=lambda table: table, write=lambda table: table[first:]),
            # A matrix of one row is stored as a vector.
            Changed(
                ("token_type_embeddings.weight", "classifier.weight"),
                read=lambda matrix: matrix.reshape(-1, dims) if matrix.size == dims else matrix,
                write=lambda matrix: matrix,
            ),
        ]

    @staticmethod
    def _head_sizes(dims: int, heads: int) -> list[tuple[str, int]]:
        return [(key, dims // heads) for key in ("key_length", "value_length")]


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
        *("directionality", "pooler_*", "layerdrop", "output_*", "*_token_ids", "language"),
        *("embedding_size", "emb_size", "sentence_transformers", OLDEST_ACTIVATION),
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
        name = self.class_name + (_CLASSIFIER if self.labels else "Model")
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
    if heads - {_CLASSIFIER, *_PRETRAINING}:
        raise settings.error("architectures", f"the only head that is supported is {_CLASSIFIER}")
    if _CLASSIFIER not in heads:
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
