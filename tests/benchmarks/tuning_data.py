"""Real data for `finetune`, from Debian's packages `fortunes` and `dataset-fashion-mnist`, and from scikit-learn."""

import csv
import gzip
import json
import random
import re
from pathlib import Path

import numpy as np

FORTUNES, FASHION = Path("/usr/share/games/fortunes"), Path("/usr/share/datasets/fashion-mnist")
TOPICS = ("art", "computers", "men-women", "politics", "science", "work")
CLOTHES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SIZES = {"train": 500, "test": 1000}


def fortunes(shortest=6):
    """Shuffled, without their attributions, and no text twice."""
    topics = {}
    for topic in TOPICS:
        for entry in (FORTUNES / topic).read_text(encoding="utf-8", errors="ignore").split("\n%\n"):
            words = re.split(r"\n\s+--", entry)[0].split()
            if shortest <= len(words) <= 60 and "".join(words).isprintable():
                topics.setdefault(" ".join(words), topic)
    return random.Random(0).sample(list(topics.items()), len(topics))


def parts(rows):
    return {"train": rows[: SIZES["train"]], "test": rows[SIZES["train"] :][: SIZES["test"]]}


def write_csv(folder, header, rows_by_part):
    for part, rows in rows_by_part.items():
        with (folder / f"{part}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return ".csv"


def write_lines(folder, rows):
    for part, own in parts(rows).items():
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return ".jsonl"


def topics(folder):
    return write_csv(folder, ("text", "label"), parts(fortunes()))


def halves(folder):
    """Find the second half of a fortune from its first."""
    texts = [text.split() for text, _ in fortunes(shortest=14)]
    rows = [{"anchor": " ".join(t[: len(t) // 2]), "positive": " ".join(t[len(t) // 2 :])} for t in texts]
    return write_lines(folder, rows)


def punctuation(folder):
    """Tell from the bare words which mark follows each."""
    marks, rows = {",": "comma", ".": "stop", "!": "stop", "?": "stop"}, []
    for text, _ in fortunes():
        found = re.findall(r"([a-z0-9']+)([,.!?]?)", text.lower())
        rows += [{"tokens": [word for word, _ in found], "tags": [marks.get(mark, "none") for _, mark in found]}]
    return write_lines(folder, [row for row in rows if row["tokens"]])


def clothes(folder):
    from PIL import Image

    for part, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = (
            gzip.decompress(next(FASHION.glob(f"{prefix}-{kind}*")).read_bytes()) for kind in ("images", "labels")
        )
        for index, image in enumerate(np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[: SIZES[part]]):
            (own := folder / part / CLOTHES[labels[8 + index]]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(own / f"{index}.png")
    return ""


def digits(folder):
    """Each of the 64 pixels is a column."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    rows = [(*row / 16, label) for row, label in zip(pixels, labels)]
    return write_csv(
        folder, [*(f"pixel{i}" for i in range(64)), "label"], parts(random.Random(0).sample(rows, len(rows)))
    )
