"""llama.cpp through its C interface, so that little of its time is Python's."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as api
import numpy as np

_BATCH = 512


@api.llama_log_callback
def _silence(level, text, data) -> None:
    pass


api.llama_log_set(_silence, None)
api.llama_backend_init()


def quantize(source: Path, destination: Path, kind: str) -> None:
    """What `llama-quantize source destination kind` does."""
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    draft = destination.with_suffix(".part")
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(draft), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source}.")
    draft.replace(destination)


class Peer:
    """A model, with room for `sequences` of `context` tokens each."""

    def __init__(
        self, path: Path, threads: int, flash: bool, context: int, sequences: int = 1
    ) -> None:
        model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max = context * sequences, sequences
        options.n_batch = options.n_ubatch = _BATCH
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = (
            api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = api.llama_init_from_model(model, options)
        self._batch = api.llama_batch_init(_BATCH, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._length = 0
        weakref.finalize(self, _free, self._batch, self._context, model)

    def rewind(self, length: int = 0) -> None:
        """Forget all but the first `length` tokens of each sequence."""
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), -1, length, -1)
        self._length = length

    def read(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """The logits (sequences, vocabulary) after adding a row of tokens to each sequence."""
        batch, length, step = self._batch, len(rows[0]), _BATCH // len(rows)
        for start in range(0, length, step):
            index = 0
            for sequence, row in enumerate(rows):
                for place in range(start, min(start + step, length)):
                    batch.token[index], batch.pos[index] = row[place], self._length + place
                    batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                    batch.logits[index] = place == length - 1
                    index += 1
            batch.n_tokens = index
            if api.llama_decode(self._context, batch):
                raise RuntimeError("llama.cpp failed to decode.")
        self._length += length
        logits = api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(rows), self._vocabulary))

    def decode(self, logits: np.ndarray, steps: int) -> None:
        """Feed each sequence its best token, `steps` times."""
        for _ in range(steps):
            logits = self.read(logits.argmax(1)[:, None].tolist())


def _free(batch, context, model) -> None:
    api.llama_batch_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
