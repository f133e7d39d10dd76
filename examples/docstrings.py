"""Writes real text to fine-tune on, with no download: `python examples/docstrings.py FOLDER`.

`train.csv` and `test.csv` hold sentences from the docstrings of Python's standard library. A sentence's label is the
module that it documents.
"""

import ast
import csv
import random
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

MODULES = ("asyncio", "doctest", "email", "http", "importlib", "inspect", "logging", "typing", "unittest", "urllib")


def docstrings(module: str) -> Iterator[str]:
    path = Path(sysconfig.get_path("stdlib"), module)
    for file in sorted(path.glob("*.py")) or [path.with_suffix(".py")]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                yield ast.get_docstring(node) or ""


def sentences(docstring: str) -> list[str]:
    found = re.split(r"(?<=\.) ", " ".join(docstring.partition(">>>")[0].split()))
    return [sentence for sentence in found if len(sentence.split()) >= 6]


def split(limit: int) -> tuple[dict[str, str], dict[str, str]]:
    """Sentences for training and for testing, with their labels. No sentence or docstring is in both."""
    train: dict[str, str] = {}
    test: dict[str, str] = {}
    for module in MODULES:
        texts = sorted(set(docstrings(module)))
        random.Random(0).shuffle(texts)
        for part, chosen in ((test, texts[: len(texts) // 4]), (train, texts[len(texts) // 4 :])):
            new = [s for text in chosen for s in sentences(text) if s not in train and s not in test]
            part |= dict.fromkeys(new[:limit], module)
    return train, test


def write(folder: Path, limit: int = 60) -> None:
    """`limit` is the most sentences that one module gives to each part of the data."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, labels in zip(("train.csv", "test.csv"), split(limit)):
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *labels.items()])
        print(f"Wrote {len(labels)} sentences to {folder / name}")


if __name__ == "__main__":
    write(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
