"""The documentation's snippets, the generated stub, and the direction of imports."""

import ast
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/lazulite"

# A module may import from its own layer and from those before it.
LAYERS = [
    {"_native"},
    {"files"},
    {"core"},
    {"utils", "extension"},
    {"nn", "optimizers", "formats"},
    {"ops", "autograd", "compat"},
    {"models"},
    {"engine"},
    {"text"},
    {"convert"},
    {"loading"},
    {"train", "doctor"},
    {"commands"},
    {"cli"},
]


def snippets(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.M))


def pages():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        if code := snippets(page):
            marks = [pytest.mark.real_model] if "HuggingFaceTB/" in code else []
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


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("lazulite."))


def test_imports_run_one_way():
    rank = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    upward = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            upward += [(path, to) for to in imported_parts(path) if rank.get(to, 0) > rank[part]]
    assert upward == []
