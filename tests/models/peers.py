"""The programs that families are compared with: transformers, llama.cpp and its converter."""

import json
import os
import runpy
import sys
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from models.families import TOKENS

_converter_modules = {}


def random_model(reference, folder):
    """The model of the folder's settings in transformers, with no weight left at 0 or 1."""
    torch, transformers = reference("torch"), reference("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(0.15 * torch.randn_like(tensor) + (tensor if tensor.ndim < 2 else 0))
    return model.eval()


def reloaded(reference, folder):
    """The folder in transformers, which must find every tensor in it and use them all."""
    model, report = reference("transformers").AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager", dtype="float32"
    )
    assert not any(report.values()), report
    return model


def their_logits(reference, model, tokens=TOKENS):
    torch = reference("torch")
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()


def llama_cpp_logits(reference, file, tokens=TOKENS, context=64, **options):
    """With keys and values in float32."""
    options |= {"n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0, "verbose": False}
    model = reference("llama_cpp").Llama(str(file), n_ctx=context, logits_all=True, **options)
    with closing(model):
        model.eval(tokens)
        return np.array(model.scores[: len(tokens)])


def convert_with_llama_cpp(reference, folder, file, *, with_tokenizer=False):
    """What convert_hf_to_gguf.py writes in float32. It knows none of our BPE tokenizers."""
    with _converter() as conversion, reference("torch").inference_mode():
        settings = conversion.ModelBase.load_hparams(folder, False)
        name = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
        kind = import_module("gguf").LlamaFileType.ALL_F32
        family = conversion.get_model_class(name)
        family.no_mtp = True  # transformers saves no layers that guess ahead.
        # transformers 5 drops older names that the converter still needs, such as rotary_pct.
        settings = json.loads((folder / "config.json").read_text()) | settings
        converter = family(folder, kind, file, eager=True, hparams=settings)
        if with_tokenizer:
            converter.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        else:
            converter.set_vocab = lambda: None
        converter.write()
    return file


def run_llama_cpp_script(name, *arguments):
    """In this process, which has imported PyTorch already."""
    script = str(Path(llama_cpp_source(), name))
    with _converter(), mock.patch("sys.argv", [script, *map(str, arguments)]):
        runpy.run_path(script, run_name="__main__")


def llama_cpp_source():
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        stop = pytest.fail if os.environ.get("LAZULITE_REQUIRE_REFERENCES") else pytest.skip
        stop("LLAMA_CPP_SOURCE does not name the folder of convert_hf_to_gguf.py.")
    return source


@contextmanager
def _converter():
    source = llama_cpp_source()
    ours, path = _swap_modules(_converter_modules), sys.path
    sys.path = [source, str(Path(source, "gguf-py")), *path]
    try:
        yield import_module("conversion")
    finally:
        _converter_modules.update(_swap_modules(ours))
        sys.path = path


def _swap_modules(modules):
    """The converter has its own `gguf` and `conversion`, which must not replace ours."""
    names = [name for name in sys.modules if name.split(".")[0] in ("gguf", "conversion")]
    former = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return former
