"""How a family's settings and tensors are spelt in GGUF. A subclass adds what is its own."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import lazulite.core as mx
from lazulite.formats import Checkpoint, Settings, Tensor
from lazulite.formats.gguf.keys import ROPE_FACTORS, SIZE_KEYS, model_keys
from lazulite.formats.gguf.pooling import POOLING_KEY
from lazulite.formats.pipeline import declares_pooling
from lazulite.formats.settings import names
from lazulite.models.base import LanguageModel
from lazulite.models.spelling import Rule, Tensors, read_by, written_by
from lazulite.models.spelling.gguf_rope import read_rope, require_same_rope, rope_keys
from lazulite.utils import tree_flatten

# Converters write these, and llama.cpp does not use them, or not with the others that a file has.
_HARMLESS_KEYS = names("""
    vocab_size tensor_data_layout rope.scaling.finetuned rope.scale_linear
    rope.scaling.original_context_length rope.scaling.yarn_attn_factor
""")
_NEUTRAL_KEYS = {
    "attention.causal": True,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "pooling_type"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), 0),
    **dict.fromkeys(("nextn_predict_layers", "rope.scaling.yarn_log_multiplier"), 0),
    **dict.fromkeys(("expert_count", "expert_used_count"), 0),
}

# The gguf package has the same names, but importing it would delay the first token.
DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
}


class GGUFSpelling:
    """A family in GGUF. Keys are named without the architecture that they begin with.

    A key that `read_settings` does not ask for is refused, unless it is harmless or neutral.

    Attributes:
        architectures: The `model_type` for each value of `general.architecture`.
        keys: The key for each setting that is the same number in both.
        names: GGUF's name for each path that the `gguf` package does not map, or maps wrongly.
            `{}` stands for the number of the block.
        float32: How the names of the matrices end that llama.cpp takes only in float32.
        without_lora: GGUF's names, in any block, of layers that llama.cpp cannot adapt.
        epsilon: The setting and the key of the norms' epsilon.
        needs_output: Whether llama.cpp wants an output matrix even if it is the embedding.
        partial_rope: Whether RoPE may turn only the first features of a head.
        harmless_keys: Keys that change nothing.
        neutral_keys: Keys that are not supported, with the value at which they are off.
    """

    architectures: ClassVar[Mapping[str, str]] = {}
    keys: ClassVar[Mapping[str, str]] = {}
    names: ClassVar[Mapping[str, str]] = {}
    float32: ClassVar[tuple[str, ...]] = ()
    without_lora: ClassVar[tuple[str, ...]] = ()
    epsilon: ClassVar = ("rms_norm_eps", "attention.layer_norm_rms_epsilon")
    needs_output: ClassVar = False
    partial_rope: ClassVar = False
    harmless_keys: ClassVar[Collection[str]] = ()
    neutral_keys: ClassVar[Mapping[str, object]] = {}

    def read_settings(self, keys: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """The config.json that says the same as `keys` and `tensors`, which have GGUF's names."""
        embedding = tensors.get("token_embd.weight")
        if embedding is None or len(embedding.shape) != 2:
            raise ValueError(f"{keys.origin} lacks the matrix token_embd.weight.")
        config: dict[str, Any] = {ours: keys.integer(key) for ours, key in SIZE_KEYS.items()}
        heads = config["num_attention_heads"]
        head_dim = keys.integer("attention.key_length", config["hidden_size"] // heads)
        whole = () if self.partial_rope else ("rope.dimension_count",)
        for key in ("attention.value_length", *whole):
            if keys.integer(key, head_dim) != head_dim:
                raise keys.error(key, f"only the head size, {head_dim}, is supported")
        for ours, key in self.keys.items():
            number = keys.number(key, zero=True)
            config[ours] = int(number) if isinstance(keys.get(key), int) else number
        return {
            "model_type": self.architectures[keys.prefix.removesuffix(".")],
            "vocab_size": embedding.shape[0],
            **config,
            "num_key_value_heads": _kv_heads(keys, heads),
            "head_dim": head_dim,
            self.epsilon[0]: keys.number(self.epsilon[1]),
            "tie_word_embeddings": "output.weight" not in tensors,
            **read_rope(keys, head_dim, tensors.get(ROPE_FACTORS)),
        }

    def write_settings(self, model: LanguageModel) -> dict[str, Any]:
        """The keys of `model`. It raises if llama.cpp would run the model otherwise."""
        config = model.config
        sizes = {key: ours for ours, key in SIZE_KEYS.items() if key != "context_length"}
        return {
            "context_length": model.context_length,
            "vocab_size": config.vocab_size,
            **{key: getattr(config, ours) for key, ours in sizes.items()},
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            self.epsilon[1]: getattr(config, self.epsilon[0]),
            **rope_keys(self.rope_settings(model), config.head_dim),
            **{key: _setting(model, ours) for ours, key in self.keys.items()},
        }

    def rules(self, model: LanguageModel) -> Sequence[Rule]:
        """How the file's tensors differ from the model's, once they bear the model's names."""
        return ()

    def other_spellings(self, model: LanguageModel) -> Sequence[Rule]:
        """Rules for other layouts of GGUF, under its names. They are only read, and come first."""
        return ()

    def architecture(self, model: LanguageModel) -> str:
        """The architecture to write `model` as."""
        by_type = {model_type: name for name, model_type in self.architectures.items()}
        if (name := by_type.get(model.settings.text("model_type"))) is None:
            raise model.settings.error("model_type", "GGUF has no architecture for that")
        return name

    def rope_settings(self, model: LanguageModel) -> Settings:
        """The settings from which `Rope.from_settings` makes the RoPE that GGUF's keys describe."""
        return model.settings

    def rope_factors(self, model: LanguageModel) -> mx.array | None:
        """The tensor of RoPE's factors, if the model needs one and the architecture has one."""
        return None

    # What loading and conversion call.

    def config_of(self, file: Checkpoint) -> Settings:
        """The settings of a GGUF file, as config.json would have them."""
        keys = model_keys(file.config)
        config = self.read_settings(keys, file.tensors)
        pooling = [POOLING_KEY] if declares_pooling(file.pipeline) else []
        keys.refuse_unknown(
            {*keys.asked, *_HARMLESS_KEYS, *self.harmless_keys, *pooling},
            {**_NEUTRAL_KEYS, **self.neutral_keys},
            "that is not supported",
        )
        return Settings(keys.origin, config)

    def metadata_of(self, model: LanguageModel) -> dict[str, Any]:
        """The architecture of `model`, and its keys in full."""
        architecture, keys = self.architecture(model), self.write_settings(model)
        settings, head_dim = self.rope_settings(model), keys["attention.key_length"]
        require_same_rope(settings, head_dim, Settings("GGUF", keys), self.rope_factors(model))
        prefixed = {f"{architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": architecture, **prefixed}

    def read_tensors(self, model: LanguageModel, file: Checkpoint) -> dict[str, Tensor]:
        """The tensors of a GGUF file, as `model` has them."""
        own = {theirs: ours for ours, theirs in self.tensor_names(model).items()}
        if twice := file.tensors.keys() & (set(own.values()) - own.keys()):
            raise ValueError(f"{file.path} holds {min(twice)}, which is not a name of GGUF's.")
        usual = read_by(self.other_spellings(model), file.tensors.items())
        renamed = ((own.get(n, n), t) for n, t in usual if n != ROPE_FACTORS)
        return self._narrowed(dict(read_by(self.rules(model), renamed)))

    def write_tensors(self, model: LanguageModel, tensors: Tensors) -> Tensors:
        """The tensors of `model`, one at a time, as a GGUF file has them."""
        names = self.tensor_names(model)
        if (factors := self.rope_factors(model)) is not None:
            yield ROPE_FACTORS, factors
        for name, tensor in written_by(self.rules(model), tensors):
            if name not in names:
                raise ValueError(f"GGUF has no name for {name}. Convert to a folder instead.")
            # llama.cpp aborts on float64, and on norms and biases of a half type.
            if not isinstance(tensor, mx.array):
                tensor = tensor.dense() if self._is_wide(name, tensor) else tensor
            elif self._is_wide(name, tensor) or tensor.dtype == mx.float64:
                tensor = tensor.astype(mx.float32)
            yield names[name], tensor
            if names[name] == "token_embd.weight" and self.needs_output and "lm_head" not in model:
                yield "output.weight", tensor

    def tensor_names(self, model: LanguageModel) -> dict[str, str]:
        """GGUF's name for each tensor that has one, by the name that it has after `rules`."""
        parameters = written_by(self.rules(model), tree_flatten(model.parameters()))
        names: dict[str, str | None] = {name: self._own_name(name) for name, _ in parameters}
        if others := [name for name, theirs in names.items() if theirs is None]:
            names |= _package_names(self.architecture(model), len(model.blocks), others)
        return {name: theirs for name, theirs in names.items() if theirs is not None}

    def _own_name(self, name: str) -> str | None:
        numbers, pattern = re.findall(r"\.(\d+)\.", name), re.sub(r"\.\d+\.", ".{}.", name)
        layer, _, kind = pattern.rpartition(".")
        if pattern in self.names:
            return self.names[pattern].format(*numbers)
        return f"{self.names[layer].format(*numbers)}.{kind}" if layer in self.names else None

    def _is_wide(self, name: str, tensor: Tensor) -> bool:
        return len(tensor.shape) == 1 or name.endswith(self.float32)

    def _narrowed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """What GGUF widens to float32 takes the type of the matrices again, if that is exact."""
        wide = {n: t for n, t in tensors.items() if isinstance(t, mx.array) and self._is_wide(n, t)}
        others = (tensor for name, tensor in tensors.items() if name not in wide)
        kinds = {t.dtype if isinstance(t, mx.array) else None for t in others}
        if len(kinds) != 1 or (dtype := kinds.pop()) is None:
            return tensors
        narrow = {name: tensor.astype(dtype) for name, tensor in wide.items()}
        exact = all(mx.array_equal(narrow[name], tensor) for name, tensor in wide.items())
        return tensors | narrow if exact else tensors


def gguf_spelling(model: LanguageModel) -> GGUFSpelling:
    """What writes `model` as GGUF, or an error that says why nothing can."""
    if model.gguf is None:
        raise ValueError(
            f"{type(model).__name__} does not say how it is spelt in GGUF, so llama.cpp could not "
            "run it. Convert to a folder instead."
        )
    return model.gguf


def refuse_biases(model: LanguageModel, *settings: str) -> None:
    """Raise if one of these `settings` gives `model` biases that llama.cpp has no place for."""
    for name in settings:
        if getattr(model.config, name):
            raise model.settings.error(name, "llama.cpp has no such biases in this family")


def require_full_width(model: LanguageModel) -> None:
    """Raise unless the heads add up to `hidden_size`, for an architecture that assumes so."""
    config = model.config
    if config.num_attention_heads * config.head_dim != config.hidden_size:
        raise model.settings.error("head_dim", "llama.cpp needs the heads to add up to hidden_size")


def _package_names(architecture: str, blocks: int, names: Iterable[str]) -> dict[str, str | None]:
    # The package imports NumPy and YAML, which would delay every model's first token.
    import gguf

    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in codes:
        return {}
    table = gguf.get_tensor_name_map(codes[architecture], blocks)
    return {name: table.get_name(name, (".weight", ".bias")) for name in names}


def _kv_heads(keys: Settings, heads: int) -> int:
    """A hybrid lists them by block, with 0 for a block that has no attention."""
    key = "attention.head_count_kv"
    if not isinstance(counts := keys.get(key), list):
        return keys.integer(key, heads)
    if any(type(count) is not int for count in counts) or len(set(counts) - {0}) != 1:
        raise keys.error(key, "all blocks with attention must have the same number")
    return int(max(counts))


def _setting(model: LanguageModel, name: str) -> Any:
    """GGUF's numbers have types, which the config has settled where config.json may not have."""
    return getattr(model.config, name) if hasattr(model.config, name) else model.settings.get(name)
