"""Each task from raw data to a folder, whose model is then run without our code."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic
from tokenizers import Tokenizer

import onnx_autodiff as ad
from tests.support.command import assert_refuses, succeeds
from tests.support.models import op_types, output_names, run
from tests.tuning.models import (
    CNN,
    COLOURS,
    WORDS,
    cnn,
    encoder,
    mlp,
    points,
    publish,
    sentences,
    write_csv,
    write_lines,
)

pytestmark = pytest.mark.filterwarnings("ignore:training made the model worse")


def config(folder="out"):
    return json.loads(Path(folder, "config.json").read_text())


def logits(text, folder="out"):
    encoding = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text)
    return run(Path(folder, "model.onnx"), input_ids=[encoding.ids], attention_mask=[encoding.attention_mask])[
        "logits"
    ][0]


def test_texts(bert, tickets, tmp_path):
    outcome = succeeds("finetune", bert, "--data", tickets, "--epochs=4", "--json")
    folder, report = tmp_path / "bert.tuned", outcome.json
    assert {Path(file) for file in report["files"]} == set(folder.iterdir())
    assert "reads the mean of 'last_hidden_state'" in outcome.err
    assert (report["task"], report["before"]["accuracy"] < 0.7, report["after"]["accuracy"]) == ("classify", True, 1)
    saved = json.loads((folder / "metrics.json").read_text())
    assert [saved[key] for key in ("task", "before", "after")] == [report[key] for key in ("task", "before", "after")]
    assert config(folder)["architectures"] == ["BertForSequenceClassification"]
    assert config(folder)["id2label"][str(logits("the old owl crow", folder).argmax())] == "bird"
    assert len(ElementTree.parse(folder / "curves.svg").findall(".//{*}polyline")) == 4

    unseen = list(sentences(30, seed=1))
    test = write_csv(tmp_path / "test.csv", "text,label", [(text, "tool") for text, _ in unseen])
    own = np.mean([config(folder)["id2label"][str(logits(text, folder).argmax())] == "tool" for text, _ in unseen])
    assert succeeds("evaluate", folder, "--data", test, "--json").json["metrics"]["accuracy"] == pytest.approx(own)
    assert "keeps its head" in succeeds("finetune", folder, "--data", tickets, "--epochs=1", "-o", "again").out


def test_what_is_reported_after_is_what_the_written_model_gives(bert, tickets, tmp_path):
    test = write_csv(tmp_path / "test.csv", "text,label", sentences(21, seed=1))
    tuned = ad.finetune(bert, tickets, validation=test, output="out", epochs=3, add_dropout=0.2, label_smoothing=0)
    assert ad.evaluate("out", test, batch_size=4).metrics == pytest.approx(tuned.after, 1e-4)


def test_several_labels_at_once(bert, tmp_path):
    rows = [
        {"text": f"{a} {b}", "labels": sorted({x, y})}
        for (a, x), (b, y) in zip(sentences(200), sorted(sentences(200, 1)))
    ]
    tuned = ad.finetune(
        bert, write_lines(tmp_path / "rows.jsonl", rows), output="out", epochs=8, class_weights="balanced"
    )
    assert (config()["problem_type"], tuned.after["f1"] > 0.9) == ("multi_label_classification", True)
    assert (logits("the owl crow a saw axe") > 0).tolist() == [True, False, True]


def test_tags_go_on_the_first_piece_of_each_word(bert, tmp_path):
    rows = [
        {"tokens": [f"{w}s" for w in text.split()], "tags": ["O"] * (len(text.split()) - 2) + [label] * 2}
        for text, label in sentences(90)
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    assert ad.finetune(bert, data, output="out", epochs=4).task == ad.evaluate("out", data).task == "tag"
    tags = [config()["id2label"][str(index)] for index in logits("bigs plums pears").argmax(1)]
    assert tags[1:7:2] == ["O", "fruit", "fruit"]


def test_pairs(bert, tmp_path):
    words = [word for own in WORDS.values() for word in own]
    rows = [{"anchor": f"the {a}", "positive": f"{b} is here", "negative": "old"} for a, b in zip(words, words[::-1])]
    data = write_lines(tmp_path / "pairs.jsonl", rows * 2)
    tuned = ad.finetune(bert, data, validation=data, output="out", epochs=60, learning_rate=0.03)
    assert (tuned.task, tuned.before["recall_at_1"] < 0.5, tuned.after["recall_at_1"]) == ("embed", True, 1)
    assert output_names(Path("out/model.onnx")) == ["last_hidden_state"]
    assert ad.evaluate("out", data).metrics["recall_at_1"] == 1


@pytest.mark.parametrize("batch", ["N", "1"])
def test_images(batch, photos, tmp_path):
    model = publish(cnn(CNN.replace("N,", f"{batch},")), tmp_path / "cnn")
    assert (
        "--normalize changes that"
        in succeeds("finetune", model / "onnx/model.onnx", "--data", photos, "--epochs=2", "-o", "out").out
    )
    pixels = (np.float32(COLOURS["green"]) / 255 - np.float32([0.485, 0.456, 0.406])) / np.float32(
        [0.229, 0.224, 0.225]
    )
    got = run(Path("out/model.onnx"), pixels=np.broadcast_to(pixels[:, None, None], (1, 3, 8, 8)))["logits"]
    assert config()["id2label"][str(got.argmax())] == "green"
    assert ad.evaluate("out", photos).metrics["accuracy"] == 1


def test_a_frozen_start_is_computed_once_and_changes_nothing(resnet, photos, monkeypatch):
    from onnx_autodiff.data import images
    from onnx_autodiff.runtime import prefix

    decoded, arrays = [], images.ImageEncoder.arrays
    monkeypatch.setattr(images.ImageEncoder, "arrays", lambda self, items: decoded.extend(items) or arrays(self, items))
    options = {"freeze": "k1", "epochs": 3, "shuffle": False, "batch_size": 8}
    kept = ad.finetune(resnet, photos, output="a", **options)
    assert len(decoded) == 36 + 1  # One more shows the sizes.
    monkeypatch.setattr(prefix, "_SHARE_WORTH_KEEPING", 2)
    plain = ad.finetune(resnet, photos, output="b", **options)
    assert len(decoded) > 4 * 36
    assert [epoch.loss for epoch in kept.epochs] == pytest.approx([epoch.loss for epoch in plain.epochs], 1e-3)


def test_a_table_keeps_the_models_head_and_finds_its_columns_again(network, table, tmp_path):
    assert ad.finetune(network, table, output="out", epochs=30, learning_rate=0.03).after["accuracy"] > 0.8
    assert output_names(Path("out/model.onnx")) == ["y"]
    swapped = write_csv(tmp_path / "swapped.csv", "label,b,id,a", [(c, b, 7, a) for a, b, c in points(120)])
    assert ad.evaluate("out", swapped).metrics == ad.evaluate("out", table).metrics


@pytest.mark.parametrize("outputs", [1, 3])
def test_amounts_in_their_own_units(outputs, tmp_path):
    network = publish(mlp(outputs), tmp_path / "m")
    data = write_csv(tmp_path / "prices.csv", "a,b,price", [(a, b, 5000 + 300.5 * a) for a, b, _ in points(120)])
    tuned = ad.finetune(network, data, column={"label": "price"}, output="out", epochs=5)
    assert (tuned.task, tuned.after["mean_error"] < 30) == ("regress", True)
    assert run(Path("out/model.onnx"), x=np.float32([[0, 0]]))["logits"].item() == pytest.approx(5000, abs=50)
    assert ad.evaluate("out", data).task == "regress"


@pytest.mark.parametrize(
    ("model", "names", "labels", "outputs"),
    [
        (mlp(), ["Left", "Up", "Right"], ["right", "left", "left"], ["y"]),
        (mlp(), ["LABEL_0", "LABEL_1", "LABEL_2"], "abc", ["logits"]),
        (mlp(), ["1", "2", "3"], "012", ["logits"]),
        (mlp(5), [], "012", ["logits"]),
        (mlp(1, ending="Sigmoid"), [], "011", ["y"]),
    ],
)
def test_whether_the_labels_are_the_models(model, names, labels, outputs, tmp_path):
    data = write_csv(tmp_path / "rows.csv", "a,b,label", [(a, b, labels[c]) for a, b, c in points(120)])
    folder = publish(model, tmp_path / "m", id2label=dict(enumerate(names)))
    ad.finetune(folder, data, output="out", epochs=20, learning_rate=0.05)
    assert output_names(Path("out/model.onnx")) == outputs
    assert list(config()["id2label"].values()) == (names if outputs == ["y"] and names else sorted(set(labels)))
    assert ad.evaluate("out", data).metrics["accuracy"] > 0.85


def test_ratings_may_be_classes_or_amounts(network, tmp_path):
    data = write_csv(tmp_path / "stars.csv", "a,b,label", [(a, b, 2 * c + 1) for a, b, c in points(60)])
    assert_refuses(tmp_path, "Give --task classify or --task regress", "finetune", network, "--data", data)
    ad.finetune(network, data, task="classify", output="out", epochs=1)
    assert config()["label2id"] == {"1": 0, "3": 1, "5": 2}


def test_a_teacher_needs_no_labels(bert, tickets, tmp_path):
    ad.finetune(bert, tickets, output="teacher", epochs=2)
    texts = write_csv(tmp_path / "texts.csv", "text", [[text] for text, _ in sentences(150, seed=2)])
    assert ad.finetune(bert, texts, teacher="teacher", output="out", epochs=15, learning_rate=0.02).task == "distill"
    assert ad.evaluate("out", tickets).metrics["accuracy"] > 0.9
    assert "accuracy" in ad.finetune(bert, tickets, teacher="teacher", output="labelled", epochs=1).after


def test_a_loss_of_ones_own_still_has_metrics(bert, tickets):
    def brier(logits, target):
        error = ad.op.Softmax(logits) - target
        return error * error

    assert (
        ad.finetune(bert, tickets, loss=brier, output="out", epochs=15, probe=False, learning_rate=0.02).after[
            "accuracy"
        ]
        > 0.8
    )


def test_a_text_is_the_same_in_any_batch(tmp_path, tickets):
    folder = publish(encoder(), tmp_path / "m")
    ad.finetune(folder, tickets, output="out", epochs=1, probe=False)
    alone, together = (ad.evaluate("out", tickets, batch_size=size).metrics for size in (1, 90))
    assert alone == pytest.approx(together, 1e-5)


def test_truncation_is_counted(bert, tickets):
    outcome = succeeds("finetune", bert, "--data", tickets, "--max-length=7", "--prepare-only", "--json")
    long = sum(len(text.split()) > 5 for text, _ in sentences(90))
    assert outcome.json["truncated"] == long > 0
    assert f"{long} texts were truncated to 7 tokens" in outcome.err


@pytest.mark.parametrize(
    "spell", [lambda bits: str(bits.tolist()), str, lambda bits: str(bits > 0), lambda bits: str((bits > 0).tolist())]
)
def test_one_hot_labels(spell, network, tmp_path):
    rows = [(a, b, int(a > 0)) for a, b, _ in points(60)]
    plain = write_csv(tmp_path / "plain.csv", "a,b,label", rows)
    lists = write_csv(tmp_path / "lists.csv", "a,b,label", [(a, b, spell(np.eye(2, dtype=int)[c])) for a, b, c in rows])
    ad.finetune(network, lists, output="out", epochs=1)
    assert ad.evaluate("out", plain).metrics["accuracy"] > 0.9


def test_numbers_in_json_are_never_read_again(tmp_path):
    model, rows = publish(mlp(1), tmp_path / "m"), [{"a": 1, "b": 2, "label": 1.234, "note": "1,5"}]
    wanted = abs(run(mlp(1), x=np.float32([[1, 2]]))["y"].item() - 1.234)
    for data in (
        write_lines(tmp_path / "a.jsonl", rows),
        write_csv(tmp_path / "a.csv", "a,b,label,note", [rows[0].values()]),
    ):
        assert ad.evaluate(model, data, column="features=a,b").metrics["mean_error"] == pytest.approx(wanted)


def test_a_dynamically_quantized_model(network, table, tmp_path):
    quantize_dynamic(network / "onnx/model.onnx", tmp_path / "int8.onnx")
    tuned = ad.finetune("int8.onnx", table, output="out", epochs=30, learning_rate=0.03)
    assert op_types(tuned.files[0]) == op_types(tmp_path / "int8.onnx")
    assert ad.evaluate("out", table).metrics["accuracy"] > 0.8 > ad.evaluate("int8.onnx", table).metrics["accuracy"]


def test_the_probe_is_kept_if_training_ruins_it(bert, tickets):
    tuned = ad.finetune(bert, tickets, output="out", epochs=2, learning_rate=50)
    assert (tuned.kept, tuned.epochs[-1].metrics["accuracy"] < 0.7) == (0, True)
    assert ad.evaluate("out", tickets).metrics["accuracy"] > 0.95
    assert ad.finetune(bert, tickets, output="out", epochs=2, learning_rate=50, resume=True).after == tuned.after


def test_a_student_takes_its_teachers_classes_and_pixels(resnet, photos, tmp_path):
    ad.finetune(resnet, photos, output="teacher", epochs=1, normalize="symmetric")
    command = ["finetune", "student", "--data", photos, "--teacher=teacher", "--task=distill", "-o", "out"]
    publish(
        ad.export(cnn(), ad.initial_state(ad.grad(cnn(), head=3, weights="inputs"), cnn())),
        tmp_path / "student",
        id2label=dict(enumerate("xyz")),
    )
    assert_refuses(tmp_path, "--normalize 0.5,0.5,0.5/0.5,0.5,0.5", *command)
    succeeds(*command, "--normalize=0.5/0.5", "--epochs=40", "--learning-rate=0.01")
    assert ad.evaluate("out", photos).metrics["accuracy"] == 1


def test_scores_are_no_features(bert, tickets, tmp_path):
    ad.finetune(bert, tickets, output="classifier", epochs=1)
    pairs = write_csv(tmp_path / "pairs.csv", "anchor,positive", sentences(20))
    assert_refuses(tmp_path, "which are no embedding", "finetune", "classifier", "--data", pairs)
    with pytest.raises(ad.UsageError, match="holds scores, and the layer that makes them was not found"):
        ad.grad(cnn(CNN.replace("Softmax(z)", "Softmax(y)").replace("chances =", "y = Relu(z) chances =")), head=2)
