"""Qwen 4: Qwen 3.5's layers between several residual streams, with attention that is sparse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.models.layers.experts import Router
from lazulite.models.layers.feed_forward import Activation, read_activation
from lazulite.models.layers.norms import OffsetNorm, widened
from lazulite.models.layers.sizes import FULL
from lazulite.models.qwen3_5 import GatedAttention, HybridBlock, Qwen35, Qwen35Config
from lazulite.models.spelling import Rule
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.state import BlockState, KVCache, RecurrentState

# So many queries are scored at once, each with every head against every group of its sequence.
_QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class Qwen4Config(Qwen35Config):
    """Whatever its name in `layer_types`, attention has an indexer."""

    hc_count: int
    hc_lowrank: int
    indexer_n_heads: int
    indexer_head_dim: int
    indexer_budget: int
    indexer_compress_ratio: int
    output_gate: Activation

    attention_types: ClassVar = (FULL, "indexed_attention", "qwen_sparse_attention")

    @classmethod
    def from_settings(cls, config: Settings, **own: Any) -> Self:
        gate = "output_gate_type" if "output_gate_type" in config else "hidden_act"
        read = super().from_settings(
            config,
            hc_count=config.integer("hc_count", 4, most=64),
            hc_lowrank=config.integer("hc_lowrank", 320, most=2**16),
            indexer_n_heads=config.integer("indexer_n_heads", 16, most=256),
            indexer_head_dim=config.integer("indexer_head_dim", 256, most=2**12),
            indexer_budget=config.integer("indexer_budget", 2048),
            indexer_compress_ratio=config.integer("indexer_compress_ratio", 4, most=256),
            output_gate=read_activation(config, gate),
        )
        if read.indexer_budget % read.indexer_compress_ratio:
            raise config.error("indexer_budget", "it must be a multiple of indexer_compress_ratio")
        if read.indexer_head_dim < read.rope.dims:
            raise config.error("indexer_head_dim", f"RoPE turns {read.rope.dims} features")
        if read.rope.long_frequencies:
            raise config.error("rope_parameters", "this family does not support LongRoPE")
        return read


class Indexer(nn.Module):
    """Chooses what each query sees: the best whole groups of positions, and the unfinished group.

    A group's key is the mean of those of its positions. To keep the same for every position, each
    stores the mean of the last few keys, and only those that end a group are read.
    """

    def __init__(self, config: Qwen4Config) -> None:
        super().__init__()
        self.head_dim, self.group_size = config.indexer_head_dim, config.indexer_compress_ratio
        self.groups = config.indexer_budget // self.group_size
        # Its heads may be wider than attention's, so YaRN's gain cannot be left to the scores.
        self.rope = replace(config.rope, gain=config.rope.gain * config.rope.score_scale**0.5)
        outputs = (config.indexer_n_heads + 1) * self.head_dim
        self.index_qk_proj = nn.Linear(config.hidden_size, outputs, bias=False)
        self.q_layernorm = OffsetNorm(self.head_dim, config.rms_norm_eps, wide=True)
        self.k_layernorm = OffsetNorm(self.head_dim, config.rms_norm_eps)
        # A choice has no gradient, so training could only let these weights decay.
        self.freeze()

    def make_cache(self) -> tuple[RecurrentState, KVCache]:
        """The last few keys, and their mean at each position."""
        return RecurrentState((self.group_size - 1, self.head_dim)), KVCache()

    def __call__(self, x: mx.array, recent: RecurrentState, means: KVCache) -> mx.array:
        """Rising positions (batch, length, n). Those after the query's own only fill the row."""
        heads = mx.unflatten(widened(self.index_qk_proj(x)), -1, (-1, self.head_dim))
        keys = self.k_layernorm(recent.scan(self._running_mean, heads[:, :, -1]))
        queries = self.q_layernorm(heads[:, :, :-1]).swapaxes(1, 2)
        # A key stands for the first position of its group. The queries move up by as much.
        queries = self.rope(queries, means.offset + self.group_size - 1)
        keys = self.rope(keys[:, None], means.offset)
        groups = means.search(self._best_groups, queries, keys, stride=self.group_size)
        positions = groups[..., None] * self.group_size + mx.arange(self.group_size)
        return mx.stop_gradient(positions.flatten(-2))

    def _running_mean(self, recent: mx.array, keys: mx.array) -> tuple[mx.array, mx.array]:
        taps = mx.full((self.head_dim, self.group_size), 1 / self.group_size)
        means, recent = mx.fast.causal_conv1d(keys, taps, None, recent)
        return means, recent

    def _best_groups(self, queries: mx.array, keys: mx.array, positions: mx.array) -> mx.array:
        whole = (positions[..., None] + 1) // self.group_size  # (batch, length, 1)
        groups = mx.arange(keys.shape[1])
        if len(groups) <= self.groups:
            best = mx.broadcast_to(groups, (*whole.shape[:2], len(groups)))
        else:
            # In this layout, a float32 product adds in the same order for any number of tokens.
            columns = mx.contiguous(widened(keys).swapaxes(1, 2))
            parts = []
            for start in range(0, queries.shape[2], _QUERIES_AT_ONCE):
                some = slice(start, start + _QUERIES_AT_ONCE)
                scores = _scores(queries[:, :, some], columns)
                ranked = mx.argsort(mx.where(groups < whole[:, some], -scores, mx.inf), axis=-1)
                parts.append(mx.sort(ranked[..., : self.groups].astype(mx.int32), axis=-1))
            best = mx.concatenate(parts, axis=1)
        # With fewer whole groups than places, the unfinished one has taken the next place already.
        return mx.concatenate([best, mx.maximum(whole, best.shape[-1])], axis=-1)


def _scores(queries: mx.array, columns: mx.array) -> mx.array:
    """(batch, length, groups): the sum over the heads of their positive products with the keys."""
    products = mx.unflatten(queries.flatten(1, 2) @ columns, 1, queries.shape[1:3])
    return _added(mx.maximum(products, 0), axis=1)


def _added(x: mx.array, axis: int) -> mx.array:
    """One after the other: a reduction may order its sum by the number of tokens."""
    first, *others = mx.unstack(x, axis=axis)
    return sum(others, first)


class SparseAttention(GatedAttention):
    """Each query sees only the positions that the indexer chooses for it."""

    def __init__(self, config: Qwen4Config) -> None:
        super().__init__(config)
        self.indexer = Indexer(config)
        self.longest_dense = config.indexer_budget + config.indexer_compress_ratio - 1

    def make_cache(self) -> BlockState:
        return KVCache(), *self.indexer.make_cache()

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        kept, offset = cache[0], cache[0].offset
        queries, keys, values, gates = self.heads(x, offset)
        chosen = self.indexer(x, *cache[1:])
        # Up to there it chooses everything, and queries that see the same keys are faster together.
        if isinstance(offset, int) and offset + x.shape[1] <= self.longest_dense:
            attended = kept.attend(queries, keys, values, scale=self.scale)
        else:
            attended = kept.attend_among(chosen, queries, keys, values, scale=self.scale)
        return self.output(attended, gates)


class StreamNorm(OffsetNorm):
    """Normalizes each of the streams (..., streams * dims) by itself, in float32."""

    def __init__(self, streams: int, dims: int, eps: float) -> None:
        super().__init__(streams * dims, eps, wide=True)
        self.streams = streams

    def __call__(self, x: mx.array) -> mx.array:
        y = mx.fast.rms_norm(mx.unflatten(x, -1, (self.streams, -1)), None, self.eps)
        return y.flatten(-2) * (1 + widened(self.weight))


class StreamMixer(nn.Module):
    """From the streams to one input: their mean, with a gate for each of their features."""

    def __init__(self, config: Qwen4Config) -> None:
        super().__init__()
        self.streams, dims = config.hc_count, config.hc_count * config.hidden_size
        self.hc_norm = StreamNorm(self.streams, config.hidden_size, config.rms_norm_eps)
        self.input_mix_weight_down = nn.Linear(dims, config.hc_lowrank, bias=False)
        self.input_mix_weight_up = nn.Linear(config.hc_lowrank, dims, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.mixed(self.hc_norm(x))

    def mixed(self, normed: mx.array) -> mx.array:
        """The result, for streams that are normalized already."""
        narrow = self.input_mix_weight_down(normed.astype(self.hc_norm.weight.dtype))
        gates = mx.sigmoid(widened(self.input_mix_weight_up(nn.silu(narrow / self.streams))))
        return _added(mx.unflatten(gates * normed, -1, (self.streams, -1)), -2) / self.streams


class HyperConnection(StreamMixer):
    """Gives a layer its input, and adds its output to each stream with a weight from 0 to 2."""

    def __init__(self, config: Qwen4Config) -> None:
        super().__init__(config)
        self.block_inject_weight = Router(config.hc_count * config.hidden_size, config.hc_count)

    def around(self, layer: nn.Module, x: mx.array, *cache: BlockState) -> mx.array:
        """The streams `x` after `layer`."""
        normed = self.hc_norm(x)
        y: mx.array = layer(self.mixed(normed).astype(self.hc_norm.weight.dtype), *cache)
        weights = 2 * mx.sigmoid(self.block_inject_weight(normed) / self.streams)
        return x + (weights[..., None] * y[..., None, :]).flatten(-2)


class Block(HybridBlock):
    """A delta net or sparse attention, and then the feed-forward network."""

    def __init__(self, config: Qwen4Config, kind: str) -> None:
        super().__init__(config, kind, SparseAttention, config.output_gate)
        self.attn_hyper_connection = HyperConnection(config)
        self.mlp_hyper_connection = HyperConnection(config)
        self.mlp = Qwen35.feed_forward(config)

    def __call__(self, x: mx.array, cache: BlockState) -> mx.array:
        x = self.attn_hyper_connection.around(self.mixer, x, cache)
        return self.mlp_hyper_connection.around(self.mlp, x)


class Qwen4(Qwen35):
    """A language model of Qwen 4's dense architecture."""

    model_types = ("qwen4_text",)
    wrappers = (Wrapper("qwen4", "qwen4_text"),)
    architecture = "Qwen4ForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 1.0,
    }
    harmless_settings = Qwen35.harmless_settings | {"index_share_for_mtp_iteration"}
    neutral_settings: ClassVar = {**Qwen35.neutral_settings, "indexer_kv_heads": 1}
    norm_name = "hyper_connection_mixer"

    config: Qwen4Config

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        config = Qwen4Config.from_settings(settings)
        return cls(
            config, [Block(config, kind) for kind in config.layer_types], StreamMixer(config)
        )

    def embed(self, tokens: mx.array) -> mx.array:
        """Every stream starts as the embedding: (batch, length, streams * dims)."""
        return mx.tile(super().embed(tokens), self.config.hc_count)

    def other_spellings(self) -> Sequence[Rule]:
        """mlx-lm lacks the family."""
        return ()

    def quantized_settings(self) -> dict[str, Any]:
        return self.stored_settings()
