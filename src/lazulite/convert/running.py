"""The weights for a model that is about to run, with its adapters apart."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import lazulite.core as mx
from lazulite.convert.recipe import Progress, Recipe
from lazulite.convert.survival import Guard, checked_max_damage
from lazulite.formats import Checkpoint, Tensor
from lazulite.formats.adapters import Adapter
from lazulite.models import LanguageModel
from lazulite.models.lora import fitted

_log = logging.getLogger(__name__)


def weights_to_run(
    model: LanguageModel,
    checkpoint: Checkpoint,
    adapters: Sequence[Adapter],
    dtype: mx.Dtype | None,
    preset: str | None,
    max_damage: float | None,
    progress: Progress | None,
) -> dict[str, Tensor]:
    """The checkpoint's tensors under `preset`, or in as many bits as the training needs."""
    recipe, share = Recipe(dtype=dtype, preset=preset), checked_max_damage(max_damage)
    fitting: list[Adapter | None] = [each for each in adapters if _fits(each, model, checkpoint)]
    guards = [
        guard
        for adapter in fitting or [None]
        if (guard := Guard.of(model, checkpoint, adapter, share))
    ]
    if preset is not None and not guards:
        return dict(recipe.apply(model, checkpoint, progress))
    if preset is not None and (tensors := _quantized(guards, recipe, progress)):
        checkpoint.tensors.clear()
        return tensors
    for guard in guards:
        if fault := guard.settle_base(may_quantize=len(guards) == 1):
            _log.warning("%s", fault)
    return checkpoint.tensors


def _fits(adapter: Adapter, model: LanguageModel, checkpoint: Checkpoint) -> bool:
    """One that does not is refused when it is applied, or is for another of a server's models."""
    try:
        fitted(adapter, model, checkpoint.tensors)
    except ValueError:
        return False
    return True


def _quantized(
    guards: Sequence[Guard], recipe: Recipe, progress: Progress | None
) -> dict[str, Tensor] | None:
    """Calibration would take too long for every start, so only the bits are raised."""
    for preset in dict.fromkeys([str(recipe.preset).lower(), "q8"]):
        tensors = guards[0].converted(replace(recipe, preset=preset), progress)
        for guard in guards:
            damage = guard.measure(guard.loaded(tensors, recipe.dtype, guard.adapter))
            if not damage.is_within(guard.share):
                break
        else:
            return tensors
        del tensors
        _log.warning(
            "With %s, the model would lose %s, so the weights %s. `lazulite convert` can keep "
            "it in fewer bits, and --max-damage 1 quantizes as asked.",
            *(preset, damage, "stay as they are" if preset == "q8" else "get q8"),
        )
    return None
