"""The labels that `fit` takes, and the heads that it makes for `ask`."""

import pathlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from . import _native
from ._inputs import column
from ._options import StrPath

Questions = Mapping[str, Mapping[str, Any]]
"""Questions by their ids, in the JSON form that `weftline ask` reads."""

Heads = StrPath | Mapping[str, bytes]
"""The bytes of each head's file by its name, or a file NAME.bin, or a folder of such files."""


class Labels(Protocol):
    """A column of labels for each question's id, as in a dict of lists or a DataFrame."""

    def __getitem__(self, question: str, /) -> Iterable[Any]: ...


@dataclass(frozen=True)
class Fitted:
    """A trained head for each question, and how well it does."""

    heads: dict[str, bytes] = field(repr=False)
    """The file of each head, for `Model.ask`."""
    reports: dict[str, dict[str, Any]]
    """The results of each head on the examples that were held out."""

    @classmethod
    def load(cls, path: StrPath) -> "Fitted":
        """Reads a file NAME.bin, or a folder of such files. They hold no reports."""
        path = pathlib.Path(path)
        files = list(path.glob("*.bin")) if path.is_dir() else [path]
        if not files:
            raise FileNotFoundError(f"{path} holds no head (NAME.bin); make some with `fit`")
        return cls({_native.head_name(file): file.read_bytes() for file in files}, {})

    def save(self, folder: StrPath, *, force: bool = False) -> None:
        """Writes ID.bin for each head, as `weftline fit` does. Only `force` lets it replace a file."""
        folder = pathlib.Path(folder)
        files = {}
        for question, head in self.heads.items():
            name = _native.head_file_name(question)
            if name is None:
                raise ValueError(f"the id {question!r} cannot be the name of a file; rename the question")
            path = folder / name
            if path.exists() and not force:
                raise FileExistsError(f"{path} exists; pass force=True to replace it")
            files[path] = head
        if len({path.name.casefold() for path in files}) < len(files):
            raise ValueError("two ids differ only in case, which some file systems ignore; rename one")
        folder.mkdir(parents=True, exist_ok=True)
        for path, head in files.items():
            # A write that fails must not damage an earlier head.
            partial = path.with_suffix(".partial")
            partial.write_bytes(head)
            partial.replace(path)


def read_heads(heads: Heads | None) -> dict[str, list[int]]:
    if heads is None:
        return {}
    if not isinstance(heads, Mapping):
        heads = Fitted.load(heads).heads
    return {name: list(head) for name, head in heads.items()}


def examples(texts: list[str], labels: Labels, questions: Questions) -> list[tuple[str, dict[str, object]]]:
    """Each text with its label for each question."""
    columns = {}
    for question in questions:
        try:
            values = column(labels[question], f"labels[{question!r}]")
        except (LookupError, TypeError) as error:
            raise TypeError(f"labels must map {question!r} to a list, with a label for each text") from error
        if len(values) != len(texts):
            raise ValueError(f"there are {len(texts)} texts, but {len(values)} labels for {question!r}")
        columns[question] = [None if _is_missing(value) else value for value in values]
    return [(text, {name: values[row] for name, values in columns.items()}) for row, text in enumerate(texts)]


def _is_missing(label: object) -> bool:
    """Whether a label is NaN or pandas' NA, which stand for an empty cell."""
    return not isinstance(label, str) and str(label) in ("nan", "<NA>")
