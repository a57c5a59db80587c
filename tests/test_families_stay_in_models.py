"""A family is one file in models/. Nothing else in the package names it."""

import re
import subprocess
import sys
from pathlib import Path

from generation import tiny

from lazulite.models.registry import built_in_families

PACKAGE = Path(__file__).parents[1] / "src/lazulite"

ANYWHERE = {
    r"\b(train|evaluate)_llama\b|\btrain llama\b": "the released functions and command",
    r"\bllama(\.cpp|-imatrix)\b": "the program that GGUF comes from, and its tool",
    r"\bOllama\b": "another program that runs GGUF",
}
IN_ONE_FILE = {
    "commands/train_llama.py": {r"def llama\(": "the command takes its name from this function"},
    "commands/train.py": {r"\bllama\b": "it registers that command"},
    "formats/byte_pairs.py": {r'"llama-bpe"': "llama.cpp's name for a way of splitting text"},
    "formats/splittings.py": {r'^    f?"[^"]+": Splitting': "the same, for all of them"},
    "formats/gguf/tokenizer.py": {r'"(llama|gpt2|bert|gemma4)"': "GGUF's kinds of tokenizer"},
    "formats/gguf/special_tokens.py": {r'"phi3"': "llama.cpp knows that tokenizer by its name"},
    "formats/pipeline.py": {r"sentence_bert_config": "a file of sentence-transformers"},
    "formats/tokenizer_json.py": {r'"Bert(Normalizer|PreTokenizer)"': "steps of a tokenizer.json"},
    "text/json_vocabulary.py": {r'"BertNormalizer"': "the same"},
    "formats/tokenizer_config.py": {
        r'"\w+Tokenizer"|"fix_mistral_regex"': "tokenizer_config.json's classes and setting"
    },
}


def family_names():
    names = set()
    for family in built_in_families():
        names |= {family.__name__, *family.model_types, family.__module__.rpartition(".")[2]}
        names |= set(family.gguf.architectures if family.gguf else ())
    # As in LlamaConfig or LLAMA_KEYS. Prose may still speak of LLaMA or Qwen 2.
    return {spelt for name in names for spelt in (name, name.capitalize(), name.upper())}


def mentions(path, pattern):
    exempt = {**ANYWHERE, **IN_ONE_FILE.get(path.relative_to(PACKAGE).as_posix(), {})}
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if pattern.search(re.sub("|".join(exempt), "", line)):
            yield f"{path.relative_to(PACKAGE)}:{number}: {line.strip()}"


def test_nothing_outside_models_names_a_family():
    names = family_names()
    assert {"Llama", "qwen3", "granitemoe"} <= names
    pattern = re.compile("|".join(map(re.escape, names)))
    outside = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "models" not in path.parents]
    assert [found for path in outside for found in mentions(path, pattern)] == []


def test_every_exemption_is_needed():
    for file, exempt in IN_ONE_FILE.items():
        text = (PACKAGE / file).read_text(encoding="utf-8")
        assert all(re.search(pattern, text, re.MULTILINE) for pattern in exempt), file


def test_a_family_is_imported_only_when_it_is_asked_for(tmp_path):
    program = """if True:
        import sys, lazulite
        from lazulite.models.registry import FAMILIES, registered
        lazulite.load(sys.argv[1])
        assert registered("granitemoe") and not registered("unheard_of")
        print(*(family.__name__ for family in FAMILIES), "gguf" in sys.modules)
    """
    folder = tiny.write_model(tmp_path / "model", model_type="mistral")
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert done.stdout.split() == ["Llama", "Granite", "GraniteMoe", "False"], done.stderr
