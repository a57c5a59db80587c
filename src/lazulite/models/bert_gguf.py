"""BERT, RoBERTa and XLM-RoBERTa in GGUF."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from lazulite import nn
from lazulite.formats import Settings, Tensor
from lazulite.formats.gguf.keys import SIZE_KEYS
from lazulite.formats.gguf.pooling import POOLING_KEY, RANK
from lazulite.models.base import LanguageModel
from lazulite.models.encoder import Encoder
from lazulite.models.layers.feed_forward import read_activation
from lazulite.models.spelling import Changed, Rule
from lazulite.models.spelling.gguf import GGUFSpelling

CLASSIFIER = "ForSequenceClassification"
_POSITIONS = "position_embeddings.weight"

_log = logging.getLogger(__name__)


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
        sizes = dict.fromkeys(("key_length", "value_length"), config["hidden_size"] // heads)
        for key, only in (sizes | {"head_count_kv": heads}).items():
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
        return config | {"architectures": [f"Bert{CLASSIFIER}"], "num_labels": count}

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        assert isinstance(model, Encoder)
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
