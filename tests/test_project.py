"""The documentation's snippets, the generated stub, and what may import what."""

import ast
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import lazulite.core as mx

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/lazulite"

# A module may import from its own layer and from those before it.
LAYERS = [
    {"_native"},
    {"files", "utils"},
    {"core"},
    {"extension"},
    {"nn", "optimizers", "formats"},
    {"ops", "autograd", "compat"},
    {"models"},
    {"engine"},
    {"text"},
    {"convert"},
    {"loading"},
    {"embedding"},
    {"train", "doctor", "serve"},
    {"commands"},
    {"cli"},
]
# The others use `lazulite.core`.
USERS_OF_NATIVE = {"files", "core", "extension", "nn", "optimizers", "ops", "autograd", "doctor"}


def snippets(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.M))


def pages():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if code := snippets(page):
            marks = [pytest.mark.real_model] if re.search("HuggingFaceTB/|MiniLM", code) else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages()))
def test_the_snippets_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(snippets(page), page.name, "exec"), {"__name__": "snippets"})


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in (ROOT / "docs").glob("*.md") if f"docs/{p.name}" not in readme] == []


def test_the_elementwise_stub_is_current():
    tool = runpy.run_path(str(ROOT / "tools/write_stubs.py"))
    assert tool["STUB"].read_text() == tool["stub_text"](), "run tools/write_stubs.py"


@pytest.fixture(scope="module")
def imports():
    """Each import of the package's own: the file, the part that it is in, and the name's pieces."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        file = path.relative_to(PACKAGE)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            ours = [name.split(".")[1:] for name in names if name.startswith("lazulite.")]
            found += [(str(file), file.parts[0].removesuffix(".py"), name) for name in ours]
    return found


def test_imports_run_one_way(imports):
    rank = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    upward = [
        (file, name[0])
        for file, part, name in imports
        if not part.startswith("__") and rank.get(name[0], 0) > rank[part]
    ]
    # The public `read_checkpoint` gives any file's tensors their usual names, which a family knows.
    assert [(Path(file).name, part) for file, part in upward] == [("sources.py", "models")]


def test_no_package_imports_what_is_private_to_another(imports):
    def is_allowed(part, name):
        if name[0] == "_native":
            return part in USERS_OF_NATIVE
        return name[0] == part or not any(re.match("_[^_]", piece) for piece in name)

    assert [(file, name) for file, part, name in imports if not is_allowed(part, name)] == []


def test_the_cores_own_folders_are_not_in_its_namespace():
    modules = {name for name, value in vars(mx).items() if inspect.ismodule(value)}
    public = {"config", "cuda", "distributed", "fast", "fft", "linalg", "metal", "random"}
    assert {name for name in modules if not name.startswith("_")} == public


def test_importing_the_layers_leaves_out_what_few_programs_need():
    program = "import sys, lazulite.nn; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    deferred = {"numpy", "zipfile", "lazulite.core.transforms.rules", "lazulite.core.io.gguf"}
    assert deferred.intersection(loaded) == set()
