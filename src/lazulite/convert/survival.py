"""Quantizing so that what was trained survives, as measured on the model's predictions.

The damage is the divergence of the result from the trained model. It is weighed against the effect
of the training, which is the divergence of the model that the training began with.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, NoReturn, Self

import lazulite.core as mx
from lazulite.convert.calibration import TOKENS, Calibration
from lazulite.convert.fusing import Fuser
from lazulite.convert.own_text import own_examples
from lazulite.convert.probe import Probe
from lazulite.convert.recipe import Progress, Recipe
from lazulite.convert.record import Record, read_record, weights_digest
from lazulite.convert.sensitivity import sample_text
from lazulite.convert.streaming import StreamedModel
from lazulite.formats import Checkpoint, Tensor, expanded
from lazulite.formats.adapters import Adapter, trained_on
from lazulite.formats.pipeline import declares_pooling
from lazulite.models import LanguageModel
from lazulite.models.loading import load_weights
from lazulite.models.lora import apply_adapter, fitted
from lazulite.text import Tokenizer
from lazulite.text.loading import open_tokenizer

MAX_DAMAGE = 0.005

_HARMLESS = 0.005  # nats: about what 8 bits cost any model
_FAINTEST = 0.02  # nats: a smaller effect cannot be told from the noise of quantizing
# An adapter does less on the model's own text than on its task, so any damage is a larger share.
_OWN_TEXT_ALLOWANCE = 5
_GAIN_OF_A_BIT = 4  # One more bit halves the errors, and the divergence goes with their squares.
_EXAMPLES_TO_MEASURE, _EXAMPLES_TO_CALIBRATE = 12, 64
_GENERAL_TOKENS = 2048
_FIVE_BITS = "Q5_K_M"

_log = logging.getLogger(__name__)


class Damage(NamedTuple):
    """Mean KL divergences from the trained model: of a result, and of the untrained model."""

    divergence: float
    effect: float

    def is_within(self, share: float) -> bool:
        """Whether the result is as good as it was asked to be, or as it can be shown to be."""
        is_faint = self.effect < _FAINTEST and math.isfinite(self.divergence)
        return is_faint or self.divergence <= max(share * self.effect, _HARMLESS)

    def __str__(self) -> str:
        return (
            f"{self.divergence / max(self.effect, 1e-9):.1%} of what was trained (KL divergence "
            f"{self.divergence:.3g}, against {self.effect:.3g} without the training)"
        )


class Survivor(NamedTuple):
    """The converted `tensors`, and the `recipe` that gave them."""

    recipe: Recipe
    tensors: dict[str, Tensor]
    damage: Damage


def checked_max_damage(share: float | None) -> float:
    """The share of the training's effect that may be lost. From 1 on, nothing is measured."""
    if share is not None and not share >= 0:
        raise ValueError(f"max_damage is a share from 0 to 1, such as 0.05, and not {share}.")
    return MAX_DAMAGE if share is None else share


@dataclass
class Guard:
    """Converts a `checkpoint` that was fine-tuned or has an `adapter`, and leaves it as it is."""

    model: LanguageModel
    checkpoint: Checkpoint
    adapter: Adapter | None
    record: Record | None
    max_damage: float

    def __post_init__(self) -> None:
        self._probe = self.record and self.record.probe
        # The share of the effect that a measurement may show as lost.
        self.share = self.max_damage * (1 if self.record else _OWN_TEXT_ALLOWANCE)

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        checkpoint: Checkpoint,
        adapter: Adapter | None,
        max_damage: float,
    ) -> Self | None:
        """None if nothing is known to have been trained, or nothing could show it."""
        if max_damage >= 1 or not model.generates or declares_pooling(checkpoint.pipeline):
            return None
        record = read_record((adapter or checkpoint).path, model.config.vocab_size)
        if record is None and (adapter is None or checkpoint.tokenizer is None):
            return None
        return cls(model, checkpoint, adapter, record, max_damage)

    def settle_base(self, *, may_quantize: bool = True) -> str | None:
        """Say what is wrong, if the adapter was trained on other weights and fails on these.

        If training quantized them as it loaded them, the checkpoint gets the same instead.
        """
        record, tensors = self.record, self.checkpoint.tensors
        if self.adapter is None or record is None or record.base == weights_digest(tensors):
            return None
        damage = self.measure(self.loaded(tensors, None, self.adapter))
        if damage.is_within(self.share):
            return None
        if record.preset is not None and may_quantize:
            as_trained = self.converted(Recipe(preset=record.preset), None)
            if self.measure(self.loaded(as_trained, None, self.adapter)).is_within(self.share):
                _log.warning(
                    "The model gets %s first, as in training. Otherwise it would lose %s.",
                    *(record.preset, damage),
                )
                tensors.update(as_trained)
                return None
        return (
            f"{self.adapter.path} was trained on other weights than these, on which it loses "
            f"{damage}. Use {trained_on(self.adapter.folder) or 'its own model'}, or train the "
            "adapter further on these weights with `lazulite train llama --adapter-path`."
        )

    def for_a_file(self, recipe: Recipe, progress: Progress | None) -> Survivor:
        """Try `recipe`, then calibration, then more bits, and raise if none keeps the training."""
        result, model = self._attempt(recipe, progress)
        if self._keeps(result):
            return self._announced(result)
        # Calibration keeps predictions, so it cannot save an update that they do not show.
        may_help = recipe.preset is not None and result.damage.effect >= _FAINTEST
        calibration = Calibration(self._tokens(model, recipe)) if may_help else None
        del model
        is_dense = all(isinstance(t, mx.array) for t in self.checkpoint.tensors.values())
        for stronger in _stronger(recipe, calibration, is_dense):
            is_far = not result.damage.is_within(_GAIN_OF_A_BIT * self.share)
            if stronger.preset == _FIVE_BITS != recipe.preset and is_far:
                continue
            _log.warning(
                "With %s, the model would lose %s. Trying %s.",
                *(_name(result.recipe), result.damage, _name(stronger)),
            )
            del result
            result = self._attempt(stronger, progress)[0]
            if self._keeps(result):
                return self._announced(result)
        if recipe.calibration and recipe.calibration.journal:
            recipe.calibration.journal.remove()
        self._refuse(result)

    def converted(self, recipe: Recipe, progress: Progress | None) -> dict[str, Tensor]:
        """All the tensors that `recipe` gives."""
        source = replace(self.checkpoint, tensors=dict(self.checkpoint.tensors))
        return dict(recipe.apply(self.model, source, progress))

    def loaded(
        self, tensors: dict[str, Tensor], dtype: mx.Dtype | None, adapter: Adapter | None
    ) -> LanguageModel:
        """A model that shares these `tensors`."""
        held = replace(self.checkpoint, tensors=dict(tensors))
        model = load_weights(self.model.fresh(), held, dtype)
        if adapter is not None:
            apply_adapter(model, adapter)
        return model

    def measure(self, model: LanguageModel) -> Damage:
        """Without a record, the first model to be measured writes the text for all."""
        probe = self._probe = self._probe or self._own_probe(model)
        return Damage(probe.divergence(model), probe.effect)

    def _attempt(self, recipe: Recipe, progress: Progress | None) -> tuple[Survivor, LanguageModel]:
        if recipe.fuser is not None:
            recipe = replace(recipe, fuser=self._fuser())
        tensors = self.converted(recipe, progress)
        model = self.loaded(tensors, recipe.dtype, None)
        return Survivor(recipe, tensors, self.measure(model)), model

    def _keeps(self, result: Survivor) -> bool:
        """Where the predictions cannot tell, the weights must show the update."""
        damage, fuser = result.damage, result.recipe.fuser
        is_shown = damage.divergence <= self.share * damage.effect
        return is_shown or (damage.is_within(self.share) and (fuser is None or fuser.is_kept))

    def _refuse(self, result: Survivor) -> NoReturn:
        if result.recipe.fuser is not None and result.damage.is_within(self.share):
            result.recipe.fuser.require_kept("this quantization")
        raise ValueError(
            f"With {_name(result.recipe)}, the model would lose {result.damage}, so nothing was "
            f"written. Choose more bits, or accept more than {self.max_damage:g} with --max-damage."
        )

    def _announced(self, result: Survivor) -> Survivor:
        if result.damage.effect >= _FAINTEST:
            _log.info("With %s, the model loses %s.", _name(result.recipe), result.damage)
        else:
            _log.warning(
                "The training changes the predictions too little to tell whether it survives. "
                "Compare the result on your own data, with `lazulite evaluate --reference`."
            )
        return result

    def _fuser(self) -> Fuser:
        assert self.adapter is not None
        return Fuser(fitted(self.adapter, self.model, self.checkpoint.tensors))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return open_tokenizer(self.checkpoint)

    def _own_probe(self, writer: LanguageModel) -> Probe:
        """The quantized model writes the text, so the exact one is read only a block at a time."""
        tensors, fuser = self.checkpoint.tensors, self._fuser()

        def untrained(name: str) -> mx.array:
            return expanded(tensors[name], mx.float32)

        def trained(name: str) -> mx.array:
            return fuser.exact(name, tensors[name]) if name in fuser else untrained(name)

        before, after = (
            StreamedModel(self.model, weight, self.checkpoint.release)
            for weight in (untrained, trained)
        )
        examples = own_examples(writer, self._tokenizer, _EXAMPLES_TO_MEASURE, seed=0)
        return Probe.of(after, examples).against(before)

    def _tokens(self, writer: LanguageModel, recipe: Recipe) -> list[int]:
        """The task's text, and general text lest the model be fitted to the task alone."""
        if self.record is not None:
            task = list(self.record.tokens)
        else:
            # The examples that are measured on have the first seeds.
            examples = own_examples(
                writer, self._tokenizer, _EXAMPLES_TO_CALIBRATE, seed=_EXAMPLES_TO_MEASURE
            )
            task = [token for example in examples for token in example.tokens]
        task *= math.ceil(_GENERAL_TOKENS / len(task))
        if recipe.calibration is not None:
            return task + _spread(recipe.calibration.tokens, TOKENS - len(task))
        return task + _spread(self._tokenizer.encode(sample_text()), _GENERAL_TOKENS)


def _stronger(recipe: Recipe, calibration: Calibration | None, is_dense: bool) -> Iterator[Recipe]:
    """Only `q4` leaves the bits to us: all else names a layout or a size."""
    if calibration is not None:
        yield replace(recipe, calibration=calibration)
    if not _is_preset(recipe) or str(recipe.preset).lower() != "q4":
        return
    # A finer grid can line up with that of quantized weights, and then rounds the update away.
    if is_dense and calibration is not None and recipe.layout == "gguf":
        yield replace(recipe, preset=_FIVE_BITS, calibration=calibration)
    if is_dense or calibration is None:
        yield replace(recipe, preset="q8", calibration=None)
    if calibration is not None:
        yield replace(recipe, preset="q8", calibration=calibration)


def _is_preset(recipe: Recipe) -> bool:
    return not (recipe.bits or recipe.group_size or recipe.budget)


def _spread(tokens: Sequence[int], most: int, length: int = 512) -> list[int]:
    """Up to `most` tokens, in runs from all over a text."""
    if len(tokens) <= most:
        return list(tokens)
    starts = (run * len(tokens) // (most // length) for run in range(most // length))
    return [token for start in starts for token in tokens[start : start + length]]


def _name(recipe: Recipe) -> str:
    if recipe.preset is None and recipe.dtype is not None:
        return recipe.dtype.name
    name = str(recipe.preset) if _is_preset(recipe) else "this quantization"
    return name + (" with calibration" if recipe.calibration else "")
