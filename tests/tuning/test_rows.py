"""Files as people save them give the same rows as clean ones, and what is wrong is named with its row."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

import onnx_autodiff as ad
from onnx_autodiff.data.cells import Numbers
from onnx_autodiff.data.tables import open_table
from tests.support.command import assert_refuses
from tests.tuning.models import points, sentences, write_csv

CLEAN = 'text,label\n"café, ""hot""",drink\ntea,drink\n'
ROWS = [('café, "hot"', "drink"), ("tea", "drink")]
SAVED = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": CLEAN.replace('",', '"\t').replace("t,", "t\t").replace("a,", "a\t").encode("utf-16"),
    "title.csv": f"Tickets, by label\n,\n\n{CLEAN},\n\n".encode(),
    "excel.CSV": 'sep=;\nText ;LABEL;;\n"café, ""hot""";drink;;\n;;;\ntea; drink ;;\n'.encode(),
    "joined.csv": CLEAN.replace("tea", "text,label\ntea").encode(),
    "unquoted.tsv": 'text\tlabel\ncafé, "hot"\tdrink\ntea\tdrink'.encode(),
    "array.json": json.dumps([{"label": label, "text": text} for text, label in ROWS], indent=2).encode(),
    "rows.jsonl": "\n\n".join(json.dumps({"Label": label, "text": text}) for text, label in ROWS).encode("utf-8-sig"),
}


def rows_in(path, encoding=None):
    return [(row["text"], row["label"]) for row in open_table(path, ["text", "label"], encoding).rows()]


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert rows_in(tmp_path / name) == ROWS


def test_a_quotation_mark_in_a_tsv_swallows_nothing(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"open\ta\nclosed"\tb\n')
    assert rows_in(path) == [('"open', "a"), ('closed"', "b")]


def test_a_legacy_encoding_must_be_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(ad.FileError, match="--encoding cp1252"):
        rows_in(path)
    assert rows_in(path, "cp1252") == ROWS


def test_parquet_with_named_classes(tmp_path):
    info = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["food", "drink"]}}}}
    table = pyarrow.table(
        {"text": [text for text, _ in ROWS], "label": [1, 1]}, metadata={"huggingface": json.dumps(info)}
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert rows_in(tmp_path / "a.parquet") == ROWS


@pytest.mark.parametrize(
    ("delimiter", "cells", "wanted"),
    [
        (",", ["1.234", "-.5", "1e3", "\N{MINUS SIGN}2", "TRUE"], [1.234, -0.5, 1000, -2, 1]),
        (";", ["1,234", "7"], [1.234, 7]),
        (";", ["1.234", "0,5", "1.234,5", "1\N{NO-BREAK SPACE}000"], [1234, 0.5, 1234.5, 1000]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        (",", ['"1,234"', "2.5"], [1234, 2.5]),
        (",", ['"1,234"', "2"], None),
        (";", ["1.234", "2"], None),
        (";", ["1,234", "2,5", "2.5"], None),
    ],
)
def test_numbers_follow_the_rest_of_the_file(delimiter, cells, wanted, tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "\n".join(f"{cell}{delimiter}label" for cell in ("x", *cells)), encoding="utf-8"
    )
    numbers = Numbers(table := open_table(path, ["label"], None), ["x"])
    read = (numbers.read(row["x"], row.place, "x") for row in table.rows())
    if wanted is None:
        with pytest.raises(ad.FileError, match=r"row 2: .* may be a fraction or thousands"):
            list(read)
    else:
        assert list(read) == wanted


def test_a_german_spreadsheet_gives_the_same_metrics(network, table, tmp_path):
    lines = [f";{a};{b};{c}.0".replace(".", ",") for a, b, c in points(120)]
    (path := tmp_path / "german.csv").write_text(
        "\n".join(["Punkte;;;", "", ";A;B;Label", *lines]), encoding="utf-8-sig"
    )
    assert ad.evaluate(network, path) == ad.evaluate(network, table)


@pytest.mark.parametrize(
    ("model", "name", "text", "message"),
    [
        ("bert", "a.csv", "Title\n\ntext,label\nowl,bird\nsaw,\n", "a.csv, row 5: 'label' has no value"),
        ("bert", "a.csv", "text,label\nowl,bird\nsaw,NaN\n", "a.csv, row 3: 'label' holds 'NaN'"),
        ("bert", "a.csv", "text,label\nowl, crow,bird\n", "a.csv, row 2: it has more cells"),
        ("bert", "a.csv", 'text,label\nowl,bird\n"saw,tool\naxe,tool\n', "a.csv, row 3: unexpected end"),
        (
            "bert",
            "a.csv",
            "text,label\nowl,bird\ncrow,Bird\n",
            "row 3: the label 'Bird' is spelled 'bird' in a.csv, row 2",
        ),
        ("bert", "a.csv", "body,label\nowl,bird\n", "Its columns: 'body', 'label'. Name one with --column text=NAME"),
        ("bert", "a.csv", "text,label,Label\nowl,a,b\n", "2 columns called 'label'"),
        ("bert", "a.csv", "text,label\n", "holds no examples"),
        ("bert", "a.csv", "", "is empty"),
        ("bert", "a.csv", "text,label\nowl,0\nsaw,1\naxe,NA\n", "a.csv, row 4: the label 'NA' is no number"),
        ("bert", "a.csv", "text,label\nowl,bird\ncrow,bird\n", "only the label 'bird'"),
        ("bert", "a.jsonl", '{"text": "owl", "label": "a"}\n{"text": "saw"\n', "a.jsonl, row 2: it is not JSON"),
        ("bert", "a.jsonl", '{"tokens": ["a", "owl"], "tags": ["O"]}', "row 1: it has 2 tokens and 1 tags"),
        ("bert", "a.parquet", "text,label", "cannot read a.parquet"),
        ("mlp", "a.csv", "a,b,label\n1,2,0\n1,NA,1\n", "a.csv, row 3: 'b' holds 'NA'"),
        ("mlp", "a.csv", "id,a,b,label\n7,1,2,0\n", "--column features=a,b,c"),
        ("mlp", "a.csv", "a,b,label\n" + "1,2,0.5\n" * 20 + "1,2,?\n", "a.csv, row 22: 'label' holds '?'"),
    ],
    ids=lambda case: re.sub(r"\W+", " ", case)[:24],
)
def test_a_fault_is_named_before_the_first_step(model, name, text, message, bert, network, tmp_path):
    (tmp_path / name).write_text(text)
    assert_refuses(tmp_path, message, "finetune", model, "--data", name)


def test_a_label_that_only_the_validation_data_has(bert, tickets, tmp_path):
    write_csv(tmp_path / "test.csv", "text,label", [*sentences(3), ("the pear", "friut")])
    assert_refuses(
        tmp_path, "test.csv, row 5: the label 'friut'", "finetune", bert, "--data", tickets, "--validation=test.csv"
    )
