"""What users call a model on the Hugging Face Hub: owner/model[@revision][/subfolder][:tag]."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

_WORD = r"\w[\w.+-]*"
# The Hub allows no "--", which its cache puts in the place of the slash.
_REPOSITORY = r"(?P<repository>\w(?:[\w.]|-(?!-))*/\w(?:[\w.]|-(?!-))*)"
_TAG = rf"(?::(?P<tag>{_WORD}))?"
_FORMS = (
    rf"{_REPOSITORY}(?:@(?P<revision>refs/pr/\d+|{_WORD}(?:%2F{_WORD})*))?(?P<path>(?:/{_WORD})*)",
    rf"{_REPOSITORY}(?P<path>(?:/{_WORD})+)@(?P<revision>{_WORD}(?:/{_WORD})*)",
)


@dataclass(frozen=True)
class HubName:
    """The parts of a name. `tag` is how the name of a GGUF file ends, and may be all of it."""

    repository: str
    revision: str | None = None
    subfolder: str = ""
    tag: str = ""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The name that `text` spells, if it spells one."""
        matches = (re.fullmatch(form + _TAG, text, re.ASCII) for form in _FORMS)
        if (found := next(filter(None, matches), None)) is None:
            return None
        path, tag = found["path"], found["tag"] or ""
        if path.lower().endswith(".gguf") and not tag:
            path, _, file = path.rpartition("/")
            tag = f"/{file}"
        revision = found["revision"] and unquote(found["revision"])
        return cls(found["repository"], revision, path.removeprefix("/"), tag)

    def __str__(self) -> str:
        """All but the tag."""
        revision = f"@{self.revision}" if self.revision else ""
        return "/".join(filter(None, (self.repository + revision, self.subfolder)))

    def within(self, listing: Collection[str]) -> list[str]:
        """The files of the repository that lie in the subfolder, by their paths from there."""
        prefix = self.in_repository("")
        return [file.removeprefix(prefix) for file in listing if file.startswith(prefix)]

    def in_repository(self, file: str) -> str:
        """The inverse of `within`."""
        return f"{self.subfolder}/{file}" if self.subfolder else file
