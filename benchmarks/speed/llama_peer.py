"""llama.cpp through its C interface, so that little of its time is Python's."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as api
import numpy as np

_BATCH = 512
_log: list[bytes] = []


@api.llama_log_callback
def _record(level, text, data) -> None:
    _log.append(text)


api.llama_log_set(_record, None)
api.llama_backend_init()


def quantize(source: Path, destination: Path, kind: str) -> None:
    """What `llama-quantize source destination kind` does."""
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    draft = destination.with_suffix(".part")
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(draft), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}.")
    draft.replace(destination)


@dataclass(frozen=True)
class Setup:
    """The settings that llama.cpp's speed depends on. `cache` is the type of keys and values."""

    flash: bool = True
    repack: bool = True
    cache: str = "F16"

    def __str__(self) -> str:
        words = ["flash" if self.flash else "no flash"]
        words += [] if self.repack else ["no repacking"]
        words += [] if self.cache == "F16" else [f"{self.cache} cache"]
        return ", ".join(words)


class _Weights:
    def __init__(self, path: Path, repack: bool) -> None:
        options = api.llama_model_default_params()
        options.use_extra_bufts = repack
        _log.clear()
        self.model = api.llama_model_load_from_file(os.fsencode(path), options)
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        weakref.finalize(self, api.llama_model_free, self.model)
        buffers = [line for line in _log if b"model buffer size" in line]
        self.are_repacked = any(b"CPU_Mapped" not in line for line in buffers)


_loaded: weakref.WeakValueDictionary[tuple[Path, bool], _Weights] = weakref.WeakValueDictionary()


class Peer:
    """A model, with room for `sequences` of `context` tokens each. Peers share their weights.

    One that is `repeatable` has one sequence, and can `repeat` it.
    """

    def __init__(
        self,
        path: Path,
        threads: int,
        setup: Setup,
        context: int,
        sequences: int = 1,
        repeatable: bool = False,
    ) -> None:
        key = path, setup.repack
        _loaded[key] = weights = _loaded.get(key) or _Weights(*key)
        self.setup, self.has_repacked = setup, weights.are_repacked
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max = context * sequences, sequences
        if repeatable:
            options.n_seq_max, options.kv_unified = 2, True
        options.n_batch = options.n_ubatch = _BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if setup.flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        options.type_k = getattr(api, f"GGML_TYPE_{setup.cache}")
        # Only flash attention reads quantized values.
        options.type_v = options.type_k if setup.flash else api.GGML_TYPE_F16
        self._context = api.llama_init_from_model(weights.model, options)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not run {path} with {setup}.")
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights.model))
        self._length = 0
        weakref.finalize(self, _free, self._batch, self._context, weights)

    def rewind(self, length: int = 0) -> None:
        """Forget all but the first `length` tokens of each sequence."""
        memory = api.llama_get_memory(self._context)
        if length:
            api.llama_memory_seq_rm(memory, -1, length, -1)
        else:  # A recurrent state can only be cleared.
            api.llama_memory_clear(memory, False)
        self._length = length

    def repeat(self, length: int) -> None:
        """Fill the cache up to `length` with copies of what it holds.

        Attention over the copies takes as long as over text that was read, which takes minutes.
        """
        size = api.llama_state_seq_get_size(self._context, 0)
        state, memory = (ctypes.c_uint8 * size)(), api.llama_get_memory(self._context)
        api.llama_state_seq_get_data(self._context, state, size, 0)
        for start in range(self._length, length, self._length):
            if not api.llama_state_seq_set_data(self._context, state, size, 1):
                raise RuntimeError("llama.cpp failed to copy its cache.")
            api.llama_memory_seq_add(memory, 1, -1, -1, start)
            api.llama_memory_seq_cp(memory, 1, 0, -1, -1)
            api.llama_memory_seq_rm(memory, 1, -1, -1)
        self.rewind(length)
        # The next step rotates the keys to their new positions, and must not be a timed one.
        self.read([[0]])
        self.rewind(length)

    def read(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """The logits (sequences, vocabulary) after adding a row of tokens to each sequence."""
        length, step = len(rows[0]), _BATCH // len(rows)
        for start in range(0, length, step):
            logits = self._step([row[start : start + step] for row in rows], wanted=1)
        return logits

    def losses(self, tokens: Sequence[int]) -> np.ndarray:
        """The cross-entropy of each token but the first, in a text that fits one batch."""
        self.rewind()
        logits = self._step([tokens[:-1]], wanted=len(tokens) - 1)
        logits = logits - logits.max(-1, keepdims=True)
        return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), tokens[1:]]

    def decode(self, logits: np.ndarray, steps: int) -> None:
        """Feed each sequence its best token, `steps` times."""
        for _ in range(steps):
            logits = self.read(logits.argmax(1)[:, None].tolist())

    def _step(self, rows: Sequence[Sequence[int]], wanted: int) -> np.ndarray:
        """The logits of the last `wanted` tokens of each row."""
        batch, length, index = self._batch, len(rows[0]), 0
        for sequence, row in enumerate(rows):
            for place, token in enumerate(row):
                batch.token[index], batch.pos[index] = token, self._length + place
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                batch.logits[index] = place >= length - wanted
                index += 1
        batch.n_tokens = index
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp failed to decode.")
        self._length += length
        logits = api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(rows) * wanted, self._vocabulary))


def _free(batch, context, weights: _Weights) -> None:
    """It is given the weights so that they outlive the context."""
    api.llama_batch_free(batch)
    api.llama_free(context)
