"""An adapter's updates as GGUF names and orders them, by the rules of the family's own tensors.

Most rules move rows, and so act on the factor that has a row for each output. `Permuted` may also
move columns, which belong to the other factor.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import lazulite.core as mx
from lazulite.formats.adapters import Adapter, LowRank
from lazulite.formats.gguf.adapter import EMBEDDING
from lazulite.models.base import LanguageModel
from lazulite.models.spelling import Changed, Permuted, Rule, Tensors, read_by, written_by
from lazulite.models.spelling.gguf import gguf_spelling


def to_gguf(adapter: Adapter, model: LanguageModel) -> Adapter:
    """A `fitted` adapter for llama.cpp, or an error if that would not apply all of it."""
    spelling, paths = gguf_spelling(model), model.paths()
    rules, names = spelling.rules(model), spelling.tensor_names(model)
    updates = _inputs_moved(adapter.updates, [rule.inverse() for rule in _permutations(rules)])
    updates = _outputs_moved(updates, lambda rows: written_by(_of_rows(rules), rows))
    named = {}
    for path, update in updates.items():
        name = names.get(f"{path}.weight", "").removesuffix(".weight")
        is_table = path in adapter.embeddings and (name != EMBEDDING or path == paths.output)
        if not name or is_table or name.rpartition(".")[2] in spelling.without_lora:
            raise ValueError(
                f"{adapter.path} adapts {path}, which llama.cpp cannot adapt. Fuse the adapter "
                "instead, with --adapter-path, or train it with other --lora-targets."
            )
        named[name] = update
    return replace(adapter, updates=named, architecture=spelling.architecture(model))


def from_gguf(adapter: Adapter, model: LanguageModel) -> Adapter:
    """The inverse of `to_gguf`. A name that the model lacks stays as it is."""
    spelling = model.gguf
    if spelling is None or not (
        spelling.architectures.get(str(adapter.architecture)) == model.settings.get("model_type")
        or spelling.architecture(model) == adapter.architecture
    ):
        raise ValueError(
            f"{adapter.path} is for GGUF's architecture {adapter.architecture!r:.60}, and the "
            "model is of another. Use the model that the adapter was trained on."
        )
    rules = spelling.rules(model)
    own = {theirs: ours for ours, theirs in spelling.tensor_names(model).items()}

    def read(rows: Tensors) -> Tensors:
        usual = read_by(_of_rows(spelling.other_spellings(model)), rows)
        return read_by(_of_rows(rules), ((own.get(name, name), t) for name, t in usual))

    updates = _inputs_moved(_outputs_moved(adapter.updates, read), _permutations(rules))
    return replace(adapter, updates=updates, architecture=None)


def _permutations(rules: Sequence[Rule]) -> list[Permuted]:
    return [rule for rule in rules if isinstance(rule, Permuted)]


def _of_rows(rules: Sequence[Rule]) -> list[Rule]:
    """What the `rules` do to rows. `Changed` concerns gains, kernels and the like."""
    kept = (rule for rule in rules if not isinstance(rule, Changed))
    return [Permuted(rule.rows, {}) if isinstance(rule, Permuted) else rule for rule in kept]


def _inputs_moved(updates: Mapping[str, LowRank], rules: Sequence[Permuted]) -> dict[str, LowRank]:
    moved = dict(updates)
    for rule in rules:
        for path, update in moved.items():
            columns = rule.of_columns(f"{path}.weight", update.a.swapaxes(-1, -2))
            assert isinstance(columns, mx.array)
            moved[path] = replace(update, a=columns.swapaxes(-1, -2))
    return moved


def _outputs_moved(
    updates: Mapping[str, LowRank], move: Callable[[Tensors], Tensors]
) -> dict[str, LowRank]:
    """Each row carries the number of its update through `move`, which may split or join layers."""
    sources = list(updates.values())
    widest = max(update.rank for update in sources)

    def tagged(number: int, update: LowRank) -> mx.array:
        rows = update.b.swapaxes(-1, -2)
        tags = mx.full((*rows.shape[:-1], widest + 1 - update.rank), number, mx.float32)
        return mx.concatenate([rows, tags], -1)

    moved = {}
    given = [
        (f"{path}.weight", tagged(*each))
        for path, each in zip(updates, enumerate(sources), strict=True)
    ]
    for name, rows in move(given):
        assert isinstance(rows, mx.array)
        tags, b = rows[..., None, :, -1], rows.swapaxes(-1, -2)
        own = {int(number): sources[int(number)] for number in set(tags.flatten().tolist())}
        scale = next(iter(own.values())).scale
        # The updates of joined layers lie side by side along the rank.
        firsts = [mx.broadcast_to(u.a, (*b.shape[:-2], *u.a.shape[-2:])) for u in own.values()]
        seconds = [(tags == n) * (u.scale / scale) * b[..., : u.rank, :] for n, u in own.items()]
        joined = LowRank(mx.concatenate(firsts, -1), mx.concatenate(seconds, -2), scale)
        moved[name.removesuffix(".weight")] = joined
    return moved
