"""Checks that a wheel holds the package's sources and what the build makes, and nothing else."""

import sys
import zipfile
from fnmatch import fnmatch
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"
BUILT = [
    "lazulite/_native.*.so",
    "lazulite/liblazulite-*",
    "lazulite/cmake/lazuliteConfig*.cmake",
    "lazulite/include/lazulite/*.h",
    "lazulite/include/lazulite/*.def",
    "lazulite-*.dist-info/*",
]

with zipfile.ZipFile(sys.argv[1]) as wheel:
    names = {name for name in wheel.namelist() if not name.endswith("/")}
sources = {
    path.relative_to(SOURCES).as_posix()
    for path in SOURCES.rglob("*")
    if path.suffix in (".py", ".pyi", ".typed") or path.parent.name == "page"
}

missing = sorted(sources - names)
missing += [pattern for pattern in BUILT if not any(fnmatch(name, pattern) for name in names)]
surplus = [name for name in sorted(names - sources) if not any(fnmatch(name, p) for p in BUILT)]
if missing or surplus:
    sys.exit(f"The wheel lacks {missing}, and should not hold {surplus}.")
print(f"The wheel holds {len(names)} files, as it should")
