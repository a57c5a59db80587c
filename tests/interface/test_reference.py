"""docs/api.md, which tools/write_reference.py writes."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_is_current():
    # In a process of its own, so that no other test's patches show.
    code = "import write_reference as w; assert w.PAGE.read_text('utf-8') == w.page_text()"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tools")
    assert result.returncode == 0, "run tools/write_reference.py"


def test_every_public_function_and_class_has_a_docstring(tool):
    public = tool("public")
    bare = [
        f"{module.__name__}.{name}"
        for module in public.modules()
        for name, value in public.names(module).items()
        if (public.is_function(value) or isinstance(value, type)) and not public.docstring(value)
    ]
    assert bare == []


def test_above_the_core_the_public_calls_are_those_that_the_manual_imports_or_names(tool):
    public = tool("public")
    pages = [page for page in (ROOT / "docs").glob("*.md") if page.name != "api.md"]
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *pages])
    for module, names in re.findall(r"^from (lazulite\.\w+) import (.*)", manual, re.M):
        if module in public.SHOWN:
            assert set(names.split(", ")) <= set(public.SHOWN[module])
    calls = [name for names in public.SHOWN.values() for name in names if name.islower()]
    assert [name for name in calls if not re.search(rf"\b{name}\b", manual)] == []
