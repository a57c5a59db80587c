"""What every language model is to the rest of Lazulite: `embed`, a list of blocks, and `head`."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Checkpoint, Settings, TokenizerData
from lazulite.models.known_settings import (
    CODE_SETTINGS,
    refuse_other_models,
    refuse_unknown_settings,
)
from lazulite.models.spelling import Rule
from lazulite.models.spelling.multimodal import Wrapper
from lazulite.models.state import BlockState

if TYPE_CHECKING:
    from lazulite.models.spelling.gguf import GGUFSpelling

# Each class that states its `model_types`, in the order of their definitions.
FAMILIES: list[type["LanguageModel"]] = []
_PARTS = ("embed", "blocks", "head", "context_length", "config")


class Paths(NamedTuple):
    """Where a model's parts are among its modules. A tied `output` is the `embedding`."""

    embedding: str | None
    blocks: tuple[str, ...]
    output: str | None


class LanguageModel(nn.Module):
    """From tokens (batch, length) to the logits of what follows each (batch, length, vocab_size).

    A subclass is made from the `Settings` of a config.json, and registers itself by stating its
    `model_types`. A setting that it does not ask for as it is made is refused, unless it is known
    to be harmless. It gives these, as attributes, properties or methods:

    Attributes:
        embed: From tokens to the first block's input (batch, length, dims).
        blocks: Modules that are called as `block(x, cache)`, with what their `make_cache()` made.
            Between `embed` and the last block, `x` may be any tree of arrays.
        head: From the last block's output to logits, for each position by itself.
        context_length: The most tokens that a sequence may have.
        config: Its settings, with `vocab_size` among them.

    It may also state these:

    Attributes:
        harmless_settings: Settings that change nothing. A `*` stands for any text.
        neutral_settings: Settings that are not supported, with the value at which they are off.
        tied_weights: The paths that files give the output matrix and the embedding. Loading then
            settles `tie_word_embeddings` by the tensors too, and drops a second copy.
        tied_aliases: For each other path that files give those two, the usual one.
        float32_weights: How the names of the parameters end that a half type would spoil.
        published_code: The classes that its published models name in `auto_map`. It stands in for
            them; they are never run.
        gguf: How it is spelt in GGUF.
        wrappers: The multimodal models whose text part it is.
    """

    model_types: ClassVar[tuple[str, ...]] = ()
    harmless_settings: ClassVar[Collection[str]] = ()
    neutral_settings: ClassVar[Mapping[str, object]] = {}
    tied_weights: ClassVar[tuple[str, str] | None] = None
    tied_aliases: ClassVar[Mapping[str, str]] = {}
    float32_weights: ClassVar[tuple[str, ...]] = ()
    published_code: ClassVar[tuple[str, ...]] = ()
    gguf: ClassVar["GGUFSpelling | None"] = None
    wrappers: ClassVar[Sequence[Wrapper]] = ()

    # False for an `Encoder`.
    generates: ClassVar[bool] = True
    # What it was built from.
    settings: Settings
    # Whether its file pairs neighbouring features for RoPE. Adapters for that file do too.
    stored_interleaved = False

    if TYPE_CHECKING:
        # Real members would hide submodules of these names.
        config: Any

        def embed(self, tokens: mx.array) -> Any: ...
        @property
        def blocks(self) -> Sequence[nn.Module]: ...
        def head(self, x: mx.array) -> mx.array: ...
        @property
        def context_length(self) -> int: ...

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "model_types" not in vars(cls):
            return
        types = cls.model_types
        if not isinstance(types, tuple | list) or not all(isinstance(t, str) for t in types):
            raise TypeError(f'{cls.__name__}.model_types must be a tuple such as ("my_model",).')
        if "gguf" not in vars(cls):
            # llama.cpp would run it as the family that it derives from.
            cls.gguf = None
        FAMILIES.append(cls)

    @classmethod
    def is_built_in(cls) -> bool:
        """Whether the class comes with Lazulite, and not from a user."""
        return cls.__module__.startswith(f"{__package__}.")

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Make the model. Override it if the constructor takes something else."""
        return cls(settings)  # type: ignore[call-arg]

    @classmethod
    def build(cls, settings: Settings) -> Self:
        """The model with random weights, or an error if it would ignore one of the `settings`."""
        # A copy has been asked nothing yet.
        settings = Settings(settings.origin, settings.values)
        if cls.is_built_in() and cls.generates:
            refuse_other_models(settings, cls.published_code)
        model = cls.from_settings(settings)
        _require_parts(model)
        # A user's class stands in for the code that a folder points to.
        replaced = () if cls.is_built_in() else CODE_SETTINGS
        known = {*settings.asked, *cls.harmless_settings, *replaced}
        refuse_unknown_settings(settings, known, cls.neutral_settings)
        model.settings = settings
        return model

    def __call__(self, tokens: mx.array, cache: Sequence[BlockState] | None = None) -> mx.array:
        """With a `cache` from `make_cache`, the tokens continue those of the earlier calls."""
        return self.head(self.run_blocks(self.embed(tokens), cache))

    def run_blocks(self, x: Any, cache: Sequence[BlockState] | None = None) -> mx.array:
        """Take what `embed` gave through all the blocks, to (batch, length, dims)."""
        for block, state in zip(self.blocks, cache or self.make_cache(), strict=True):
            x = block(x, state)
        return cast(mx.array, x)

    def make_cache(self) -> list[BlockState]:
        """An empty state for each block."""
        return [block.make_cache() for block in self.blocks]

    def fresh(self) -> Self:
        """Another model of the same settings, with random weights."""
        return self.build(self.settings)

    def paths(self) -> Paths:
        """The blocks, and outside them the layers with a row for each token."""
        modules = self.named_modules()
        path_of = {id(module): path for path, module in modules}
        blocks = tuple(path_of[id(block)] for block in self.blocks)
        inside = tuple(f"{path}." for path in blocks)
        tables = {
            path: module
            for path, module in modules
            if isinstance(weight := module.get("weight"), mx.array)
            and (weight.ndim, weight.shape[:1]) == (2, (self.config.vocab_size,))
            and not path.startswith(inside)
        }
        # Modules come last to first, and a table of positions may be as long as that of tokens.
        embeddings = [path for path, module in tables.items() if hasattr(module, "as_linear")]
        embedding = embeddings[-1] if embeddings else None
        output = next((path for path in tables if path not in embeddings), embedding)
        return Paths(embedding, blocks, output)

    # How files spell it

    def spelling(self) -> Sequence[Rule]:
        """How the tensors of transformers differ from its parameters. Folders are written so."""
        return ()

    def other_spellings(self) -> Sequence[Rule]:
        """Rules for other folders, which are only read. They come before those of `spelling`."""
        return ()

    def stored_settings(self) -> dict[str, Any]:
        """The config.json of a folder that holds it."""
        values = self.settings.values
        return {name: value for name, value in values.items() if name not in CODE_SETTINGS}

    def quantized_settings(self) -> dict[str, Any]:
        """The same with quantized matrices, which mlx-lm reads and transformers does not."""
        return self.stored_settings()

    @classmethod
    def from_consolidated(cls, stored: Checkpoint) -> Checkpoint:
        """A checkpoint with the tensor names of Meta's own code, under those of a folder."""
        return stored

    @classmethod
    def overrule_tokenizer(cls, data: TokenizerData) -> TokenizerData:
        """A tokenizer that came with this family, as transformers reads it for that reason."""
        return data


def _require_parts(model: LanguageModel) -> None:
    lacking = [part for part in _PARTS if not hasattr(model, part)]
    if lacking or not hasattr(model.config, "vocab_size"):
        raise ValueError(
            f"{type(model).__name__} has no {lacking[0] if lacking else 'config.vocab_size'}. "
            "A model needs embed, blocks, head, context_length and config.vocab_size."
        )
    for block in model.blocks:
        if not hasattr(block, "make_cache"):
            raise ValueError(
                f"{type(block).__name__} has no make_cache. A block needs it to say what it keeps "
                "about a sequence, which may be an empty tuple."
            )
