"""`finetune` on rows of text, with a model that predicts the next token."""

from pathlib import Path

import pytest

import onnx_autodiff as ad
from tests.support.command import assert_refuses
from tests.support.models import parse, random, run
from tests.tuning.models import VOCABULARY, publish, write_csv, write_lines

BIGRAMS = f"""g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, {len(VOCABULARY)}] logits) {{
    e = Gather(table, input_ids)  h = MatMul(e, w)  t = Tanh(h)  logits = MatMul(t, out) }}"""


WEIGHTS = {"table": random(len(VOCABULARY), 16), "w": random(16, 16) / 4, "out": random(16, len(VOCABULARY)) / 4}


@pytest.fixture
def decoder(tmp_path):
    return publish(parse(BIGRAMS, **WEIGHTS), tmp_path / "decoder")


def following(word):
    logits = run(Path("out/model.onnx"), input_ids=[[VOCABULARY.index(word)]], attention_mask=[[1]])["logits"]
    return VOCABULARY[logits.argmax()]


def test_only_the_completion_is_learnt(decoder, tmp_path):
    rows = [{"prompt": "the old ", "completion": "owl crow"}, {"prompt": "owl saw big ", "completion": "pear"}] * 2
    data = write_lines(tmp_path / "rows.jsonl", rows)
    tuned = ad.finetune(decoder, data, validation=data, output="out", learning_rate=0.03)
    assert (tuned.task, tuned.before["perplexity"] > 10) == ("causal-lm", True)
    assert ad.evaluate("out", data).metrics["perplexity"] == pytest.approx(1, abs=0.05)  # "owl saw" would raise it.
    assert [following(word) for word in ("old", "owl", "big")] == ["owl", "crow", "pear"]


def test_text_alone_is_for_a_model_that_generates(decoder, bert, tmp_path):
    data = write_csv(tmp_path / "rows.csv", "text", [["the old owl"], ["a big pear"]])
    assert ad.evaluate(decoder, data).task == "causal-lm"
    assert_refuses(tmp_path, "has no column 'label'", "finetune", bert, "--data", data)
    assert_refuses(tmp_path, "does not fit the model", "finetune", bert, "--data", data, "--task=causal-lm")


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    text = BIGRAMS.replace("t = Tanh(h)", "all = ReduceMean(h, one)  t = Add(h, all)")
    masked, data = (
        publish(parse(text, **WEIGHTS, one=[1]), tmp_path / "m"),
        write_csv(tmp_path / "a.csv", "text", [["a owl"]]),
    )
    for command in ("finetune", "evaluate"):
        assert_refuses(tmp_path, "sees the tokens that follow", command, masked, "--data", data)


def test_a_row_whose_answer_is_cut_off_is_refused(decoder, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "the old old old ", "completion": "owl"}])
    assert_refuses(
        tmp_path, "row 1: its first tokens hold nothing to learn", "evaluate", decoder, "--data", data, "--max-length=4"
    )
