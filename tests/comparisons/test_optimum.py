"""Language models as Optimum exports them: against transformers' gradients, and tuned for Optimum to generate from."""

import json
import shutil

import numpy as np
import pytest

import onnx_autodiff as ad
from onnx_autodiff.data.model_folders import locate
from onnx_autodiff.options.declare import filled
from onnx_autodiff.options.tuning import EvaluateOptions
from onnx_autodiff.tuning.examples import Reader
from onnx_autodiff.tuning.subject import Subject
from tests.comparisons.with_optimum import under_optimum
from tests.support.models import input_names, run

pytestmark = [pytest.mark.external, pytest.mark.network]
transformers = pytest.importorskip("transformers")
decoders = pytest.importorskip("tests.comparisons.decoders")

IDS = np.random.default_rng(0).integers(3, 160, (2, 11))
MASK = (np.arange(11) < np.array([[11], [7]])).astype(np.int64)
ANSWERS = np.array([[2, 9, 40, 7, 1], [2, 11, 1, 0, 0]])
# Optimum 2.1 exports neither of the two mixtures of experts.
DECODERS = {
    family: decoders.SIZES | settings
    for family, settings in decoders.FAMILIES.items()
    if family not in ("lfm2_moe", "gpt_oss")
}
DECODERS["gemma3_text"]["tie_word_embeddings"] = False  # Its export stores the table twice, as two weights.
_STARTING = {"vocab_size": 160, "d_model": 32, "decoder_start_token_id": 2}
_BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 64))}
PAIRS = {
    "t5": (_STARTING | {"d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}, "encoder.final_layer_norm.weight"),
    "bart": (_STARTING | _BART, "model.encoder.layernorm_embedding.weight"),
}
TABLE = "model.embed_tokens.weight"
TO_DECODERS = {"input_ids": IDS, "attention_mask": MASK}
TO_PAIRS = TO_DECODERS | {"decoder_input_ids": ANSWERS}
LEARNT = np.where(ANSWERS, ANSWERS, -100)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """By family: the folder, and transformers' loss and gradient."""
    root, following = tmp_path_factory.mktemp("optimum"), np.pad(LEARNT[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    cases = {
        name: (sizes, TO_DECODERS | {"labels": np.where(MASK, IDS, -100)}, TABLE) for name, sizes in DECODERS.items()
    }
    cases |= {name: (sizes, TO_PAIRS | {"labels": following}, weight) for name, (sizes, weight) in PAIRS.items()}
    calls = (
        ("export_random", name, sizes, root / name, {key: rows.tolist() for key, rows in feeds.items()}, weight)
        for name, (sizes, feeds, weight) in cases.items()
    )
    return {name: (root / name, *results) for name, results in zip(cases, under_optimum(*calls))}


def assert_agrees(source, weight, feeds, loss, gradient):
    derived = ad.grad(source, loss="logits=causal-lm", wrt=weight)
    got = run(derived, {name: array for name, array in feeds.items() if name in input_names(derived)})
    assert got["loss"] == pytest.approx(loss, 1e-4)
    assert np.linalg.norm(got[f"{weight}_grad"] - gradient) < 1e-4 * np.linalg.norm(gradient)


def test_each_family_has_transformers_gradient(exports, subtests):
    for family, (folder, *wanted) in exports.items():
        with subtests.test(family):
            if family in DECODERS:
                feeds = TO_DECODERS | {"position_ids": np.tile(np.arange(11), (2, 1)), "target": IDS}
                assert_agrees(folder, TABLE, feeds, *wanted)
                ad.Trainer(ad.grad(folder, loss="causal-lm", optimizer="adamw", lora="*.mlp.*")).evaluate(feeds, 1)
            else:
                assert_agrees(folder, PAIRS[family][1], TO_PAIRS | {"target": LEARNT}, *wanted)
                merged = shutil.copytree(folder, folder.with_name(f"{family}-merged"))
                (merged / "decoder_model.onnx").unlink()
                assert_agrees(merged, PAIRS[family][1], TO_PAIRS | {"target": LEARNT}, *wanted)
                for options in ({}, {"lora": "*.layer*.1.*"}):
                    assert_each_file_is_trained(folder, folder.with_name(f"{family}-{len(options)}"), options)


def assert_each_file_is_trained(folder, output, options):
    step = ad.grad(folder, loss="causal-lm", optimizer="adamw", **options)
    trainer = ad.Trainer(step)
    first, *_, last = (trainer.step(TO_PAIRS | {"target": LEARNT}, 0.01) for _ in range(5))
    assert last < first - 0.5
    wanted = run(ad.export(folder, trainer.state), TO_PAIRS)["logits"]
    ad.export(folder, trainer.state, output=output)

    def decoded(file, **feeds):
        return run(output / file, {name: x for name, x in feeds.items() if name in input_names(output / file)})

    hidden = run(output / "encoder_model.onnx", TO_DECODERS)["last_hidden_state"]
    common = {"encoder_hidden_states": hidden, "encoder_attention_mask": MASK}
    start = decoded("decoder_model.onnx", input_ids=ANSWERS[:, :2], **common)
    np.testing.assert_allclose(start["logits"], wanted[:, :2], atol=1e-4)
    common |= {name.replace("present", "past_key_values"): cache for name, cache in start.items()}
    for file in ("decoder_with_past_model.onnx", "decoder_model_merged.onnx"):
        got = decoded(file, input_ids=ANSWERS[:, 2:3], use_cache_branch=[True], **common)
        np.testing.assert_allclose(got["logits"], wanted[:, 2:3], atol=1e-4)


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_t5_learns_a_task_and_generates_with_its_caches(tmp_path):
    under_optimum(("export", "google-t5/t5-small", tmp_path / "t5"))
    names, cities = "Ada Ben Cleo Dan Eva Finn Gus Hana Ivan Jo Kim Leo", "Paris Oslo Rome Lima Cairo Tokyo Bern Quito"
    rows = (
        {"prompt": f"{name} lives in {city}.", "completion": f"city: {city}; name: {name}"}
        for name in names.split()
        for city in cities.split()
    )
    tuned = ad.finetune(tmp_path / "t5", write_rows(tmp_path / "rows.jsonl", rows), output=tmp_path / "tuned", epochs=2)
    assert tuned.task == "seq2seq" and tuned.after["perplexity"] < 1.1 < 100 < tuned.before["perplexity"]
    (texts,) = under_optimum(("generate", tmp_path / "tuned", ["Zoe lives in Berlin.", "Tom lives in Madrid."]))
    assert texts == [["city: Berlin; name: Zoe", "city: Madrid; name: Tom"]] * 2

    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    ad.export(tmp_path / "t5", tmp_path / "tuned" / "state.safetensors", format="peft", output=tmp_path / "adapter")
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(
        **{k: torch.tensor(x) for k, x in TO_PAIRS.items()}
    )
    before, after = (run(ad.load(tmp_path / name), TO_PAIRS)["logits"] for name in ("t5", "tuned"))
    assert np.linalg.norm(theirs.logits.detach().numpy() - after) < 1e-3 * np.linalg.norm(after - before)


def sound(kind, seed, rate=16000):
    rng, time = np.random.default_rng(seed), np.arange(rate) / rate
    hertz = rng.uniform(0.8, 1.2) * {"A hum.": 120, "A whistle.": 2500, "A hiss.": 0}[kind]
    return (np.sin(2 * np.pi * hertz * time) + rng.normal(0, 0.01 if hertz else 0.5, rate)).astype(np.float32) / 4


def test_whisper_learns_a_task_and_generates_with_its_caches(tmp_path):
    soundfile, kinds = pytest.importorskip("soundfile"), ["A hum.", "A whistle.", "A hiss."]
    under_optimum(("export", "openai/whisper-tiny", tmp_path / "whisper"))
    rows = [{"audio": f"{seed}.wav", "text": kinds[seed % 3]} for seed in range(18)]
    for seed, row in enumerate(rows):
        soundfile.write(tmp_path / row["audio"], np.tile(sound(row["text"], seed, 22050)[:, None], 2), 22050)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(ad.UsageError, match="--language en"):
        ad.finetune(tmp_path / "whisper", data, output=tmp_path / "tuned")
    ad.finetune(tmp_path / "whisper", data, output=tmp_path / "tuned", language="en", epochs=8)
    for kind in kinds:
        np.save(tmp_path / f"{kind}npy", sound(kind, 100))
    (texts,) = under_optimum(("generate", tmp_path / "tuned", [tmp_path / f"{kind}npy" for kind in kinds]))
    assert texts == [kinds] * 2


def test_the_spectrogram_and_the_targets_are_whispers_own(tmp_path):
    soundfile, processor = (
        pytest.importorskip("soundfile"),
        transformers.AutoProcessor.from_pretrained("openai/whisper-tiny"),
    )
    soundfile.write(tmp_path / "a.wav", samples := sound("A whistle.", 0), 16000, "FLOAT")
    subject = Subject(locate("Xenova/whisper-tiny", None))
    options = filled(EvaluateOptions, {"language": "de"})
    data = write_rows(tmp_path / "rows.jsonl", [{"audio": "a.wav", "text": "Ein Pfiff."}])
    reader = Reader(subject, subject.inputs, data, options, columns={})
    got = reader.encoder.arrays(reader.read(reader.table).items[0][0])
    processor.tokenizer.set_prefix_tokens("de", "transcribe")
    assert got["decoder_input_ids"].tolist() == [processor.tokenizer(" Ein Pfiff.").input_ids]
    np.testing.assert_allclose(got["input_features"], processor(samples, sampling_rate=16000).input_features, atol=1e-4)
