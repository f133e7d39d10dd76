"""The JavaScript package, as `npm pack` gives it, in Node and outside the checkout."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy

import onnx_autodiff as ad
from tests.runtime.javascript import PACKAGE, SCENARIO, assert_trained_as_in_python, call, in_node, npm, write_problem
from tests.runtime.problems import assert_same_state, classifier, labelled, wide, with_modes, write_data, write_step
from tests.support.command import assert_refuses, succeeds
from tests.support.models import ROOT, parse, random, write

pytestmark = [pytest.mark.external, pytest.mark.network]

NESTED_DROPOUT = parse(
    """g (float[N, 4] x) => (float[N, 3] y) <int64 n = {2}, bool on = {1}, float p = {0.3}, float low = {-1000}> {
    last = Loop(n, on, x) <body = b (int64 i, bool c, float[N, 4] h) => (bool go, float[N, 4] r) {
        go = Identity(c)  m = MatMul(h, w1)  d = Dropout(m, p, on)  r = Tanh(d) }>
    s = ReduceSum<keepdims = 0>(x)  is = Greater(s, low)
    y = If(is) <then_branch = t () => (float[N, 3] a) { e = Dropout(last, p, on)  a = MatMul(e, w2) },
                else_branch = f () => (float[N, 3] z) { z = MatMul(last, w2) }> }""",
    w1=random(4, 4) / 2,
    w2=random(4, 3),
)
TYPED = """import * as ort from "onnxruntime-node";
import { AutodiffError, readTensors, Trainer } from "onnx-autodiff";

const trainer = await Trainer.load(ort, "step.onnx", { session: { executionProviders: ["cpu"] } });
const loss: number = (await trainer.step(await readTensors("data.safetensors"), 0.1)).loss;
const y: ort.Tensor = (await trainer.predict({ x: new ort.Tensor([true]), z: { data: [1, 2], dims: [2] } })).y;
const file = new Blob([await trainer.save()]), error: Error = new AutodiffError();
// @ts-expect-error
await trainer.step({ x: [1, 2] });
// @ts-expect-error
const text: string = await trainer.evaluate({});
// @ts-expect-error
await Trainer.load(ort, "step.onnx", { session: { executionProvider: "cpu" } });
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    tarball = folder / npm("pack", "--pack-destination", folder, cwd=PACKAGE).split()[-1]
    (folder / "package.json").write_text('{"type": "module"}')
    npm("install", "--prefer-offline", "--no-audit", "--ignore-scripts", tarball, cwd=folder)
    for name in ("onnxruntime-node", "onnxruntime-common"):
        (folder / "node_modules" / name).symlink_to(PACKAGE / "node_modules" / name)
    return folder


@pytest.fixture
def node(project, tmp_path):
    """Runs JavaScript in `tmp_path`. `refusal` gives the message with which a promise is rejected."""
    prelude = f"""const ort = await import("onnxruntime-node"), ad = await import("onnx-autodiff");
        const {{ Trainer, readTensors }} = ad, fs = await import("node:fs");
        const refusal = (call) => call.then(() => "none", (e) => (e instanceof ad.AutodiffError ? e.message : "other"));
        process.chdir({json.dumps(str(tmp_path))});"""
    return lambda body: in_node(project, prelude + body)


def assert_messages(node, setup, cases):
    found = node(f"{setup} return [{', '.join(f'await refusal({code})' for code in cases)}];")
    assert [(code, text) for (code, part), text in zip(cases.items(), found, strict=True) if part not in text] == []


@pytest.mark.parametrize(
    ("source", "flags", "options", "tolerance"),
    [
        pytest.param(with_modes(), ["--compact-state"], {}, 1e-4, id="modes, compact"),
        pytest.param(NESTED_DROPOUT, [], {}, 1e-4, id="Dropout in subgraphs"),
        pytest.param(wide(), ["--lora=w2"], {"data": "weights"}, 1e-4, id="adapters, external data"),
        pytest.param(with_modes("double", np.float64), [], {"dtype": np.float64}, 1e-9, id="float64"),
        pytest.param(with_modes("float16", np.float16), [], {"dtype": np.float16}, 2e-2, id="float16"),
    ],
)
def test_it_trains_as_python_does(source, flags, options, tolerance, node, tmp_path):
    folder = write_problem(tmp_path / "a #1 folder", source, *flags, **options)
    assert_trained_as_in_python(folder, node(f"return ({SCENARIO})(ort, ad, '{folder.name}');"), tolerance)


def test_a_state_with_a_best_epoch_gives_that_epochs_weights(node, tmp_path):
    step, data = write_step(tmp_path / "step.onnx"), labelled(16)
    contrary = data | {"target": (data["target"] + 1) % 3}
    fitted = ad.fit(
        step, data, validation=contrary, epochs=9, metric="loss", learning_rate=0.3, output=tmp_path / "best"
    )
    assert fitted.kept.number < 9
    node("""const trainer = await Trainer.load(ort, "step.onnx", { state: "best" });
        fs.writeFileSync("again", await trainer.save()); return 0;""")
    assert_same_state(ad.Trainer(step, tmp_path / "again").state, fitted.state)


def test_states_go_both_ways(node, tmp_path):
    write_problem(tmp_path, with_modes(), "--optimizer=adagrad", "--initial-accumulator-value=0.5")
    step, data = tmp_path / "step.onnx", write_data(tmp_path / "data.npz", labelled(40))
    succeeds("fit", step, "--data", data, "-o", tmp_path / "fitted")
    start = ad.initial_state(step)
    weights = {name: x for name, x in start.items() if not name.startswith("optimizer.") and not name.endswith(".sum")}
    safetensors.numpy.save_file(weights, tmp_path / "weights")
    node("""const bytes = fs.readFileSync("step.onnx"), blob = new Blob([fs.readFileSync("fitted")]);
        fs.writeFileSync("again", await (await Trainer.load(ort, bytes, { state: blob })).save());
        fs.writeFileSync("fresh", await (await Trainer.load(ort, "step.onnx", { state: "weights", seed: 7 })).save());
    """)
    load = safetensors.numpy.load_file
    assert_same_state(load(tmp_path / "again"), load(tmp_path / "fitted"))
    assert_same_state(load(tmp_path / "fresh"), start | {"optimizer.seed": 7})
    succeeds("fit", step, "--data", data, "--state", tmp_path / "again", "-o", tmp_path / "further")
    other = write_problem(tmp_path / "other", classifier()) / "source.onnx"
    assert_refuses(tmp_path, "other weights", "export", other, tmp_path / "again", "-o", tmp_path / "no.onnx")


@pytest.mark.parametrize("name", ["adapters", "two-terms", "untied", "loss-model"])
def test_the_models_of_format_1_train(name, node, tmp_path):
    stored = ROOT / "tests" / "formats" / "1"
    safetensors.numpy.save_file(batch := dict(np.load(stored / f"{name}.npz")), tmp_path / "batch")
    found = node(f"""const trainer = await Trainer.load(ort, {json.dumps(str(stored / f"{name}.onnx"))});
        const batch = await readTensors("batch");
        return [(await trainer.step(batch)).loss, await trainer.evaluate(batch)];""")
    trainer = ad.Trainer(stored / f"{name}.onnx")
    assert found == pytest.approx([trainer.step(batch), trainer.evaluate(batch, 1000)], rel=1e-5)


def test_bad_files_are_refused(node, tmp_path):
    write_problem(tmp_path, wide(), "--lora=w1", data="weights")
    write_problem(tmp_path / "other", classifier())
    for name, flag in {"rank": "--lora-rank=2", "alpha": "--lora-alpha=3", "more": "--lora=w2"}.items():
        write_problem(tmp_path / name, wide(), "--lora=w1", flag)
    halves = ["--loss=mse", "--optimizer=sgd", "--split", "-o", tmp_path / "half.onnx"]
    succeeds("grad", tmp_path / "source.onnx", *halves)
    state = ad.initial_state(tmp_path / "step.onnx")
    safetensors.numpy.save_file(state, tmp_path / "future", {"onnx_autodiff": '{"format": 99}'})
    del state["w1.lora_A.exp_avg"]
    safetensors.numpy.save_file(state, tmp_path / "lacking")
    setup = """const load = (options, model = "step.onnx") => Trainer.load(ort, model, options);
        const [bytes, state] = ["step.onnx", "step.state.safetensors"].map((name) => fs.readFileSync(name));
        const escaping = Buffer.from(bytes.toString("latin1").replaceAll("step.onnx.data", "../e.onnx.data"), "latin1");
        fs.writeFileSync("other/escaping.onnx", escaping);"""
    cases = {
        "load({ state: 'other/step.state.safetensors' })": "trained from a model with other weights",
        "load({ state: 'rank/step.state.safetensors' })": "is float32[2,4] in rank/step.state.safetensors, not",
        "load({ state: 'more/step.state.safetensors' })": "which the step model does not take",
        "load({ state: 'lacking' })": "lacks 'w1.lora_A.exp_avg'",
        "load({ state: 'future' })": "Upgrade this package",
        "load({ state: 'step.onnx' })": "Give a whole safetensors file",
        "load({ state: state.subarray(0, -4) })": "Give a whole safetensors file",
        "load({ inference: 'source.onnx' })": "does not take its weights as inputs",
        "load({ inference: 'other/fed.onnx' })": "made from a model with other weights",
        "load({ inference: 'more/fed.onnx' })": "differ in 'w2.lora_A'",
        "load({ inference: 'alpha/fed.onnx' })": "differ in 'optimizer.lora_alpha'",
        "load({}, 'missing.onnx')": "cannot read missing.onnx",
        "load({}, 'source.onnx')": "not a step model",
        "load({}, 'half.onnx')": "without --split",
        "load({}, 'lacking')": "not an ONNX model",
        "load({}, bytes.subarray(0, 999))": "not an ONNX model",
        "load({}, 'other/escaping.onnx')": "keeps data in '../e.onnx.data'",
        "load({ state }, bytes)": "Give that file in the option externalData",
        "load({ state, externalData: { 'step.onnx.data': 'step.onnx.data' } }, bytes)": "none",
        "(await load()).predict({})": "Give the option inference",
    }
    assert_messages(node, setup, cases)


def test_bad_batches_are_refused_and_change_nothing(node, tmp_path):
    write_problem(tmp_path, classifier())
    setup = """const trainer = await Trainer.load(ort, "step.onnx", { inference: "fed.onnx" });
        const x = { data: [1, 2, 3, 4, 5, 6, 7, 8], dims: [2, 4] };
        const labels = (...data) => ({ data, dims: [data.length] }), target = labels(2, -100);"""
    cases = {
        "trainer.step({ x })": "lacks 'target'",
        "trainer.step({ x, target, w1: x })": "holds 'w1'",
        "trainer.step({ x: x.data, target })": "must be a Tensor or { data, dims }",
        "trainer.step({ x: { ...x, dims: [4, 2] }, target })": "has shape [4,2], but the model takes [N,4]",
        "trainer.step({ x, target: labels(1) })": "'target' has 1 examples, but 'x' has 2",
        "trainer.step({ x: { data: [], dims: [0, 4] }, target: labels() })": "no examples",
        "trainer.step({ x, target: labels(1, 0.5) })": "holds 0.5, which does not fit the model's int64",
        "trainer.step({ x: { ...x, data: Array(8).fill(1e99) }, target })": "does not fit the model's float32",
        "trainer.step({ x, target: labels(1, 3) })": "the label 3, but 'y' has 3 classes",
        "trainer.evaluate({ x, target: labels(1, -1) })": "the label -1",
        "trainer.step({ x, target }, NaN)": "learning rate",
        "trainer.predict({ target })": "lacks 'x'",
        "trainer.evaluate({ x, target })": "none",
        "trainer.save().then((file) => fs.writeFileSync('after', file))": "none",
        "trainer.dispose().then(() => trainer.save())": "disposed",
    }
    assert_messages(node, setup, cases)
    assert_same_state(safetensors.numpy.load_file(tmp_path / "after"), ad.initial_state(tmp_path / "step.onnx"))


def test_labels_are_checked_for_an_inner_value_but_not_at_padding(node, tmp_path):
    text = "g (float[N, T, 4] x, int64[N, T] attention_mask) => (float[N, T, 3] y) { z = MatMul(x, w)  y = Tanh(z) }"
    source = write(parse(text, w=random(4, 3)), tmp_path / "source.onnx")
    flags = ["--loss=z=cross-entropy", "--padding-mask=attention_mask", "--optimizer=sgd"]
    succeeds("grad", source, *flags, "-o", tmp_path / "step.onnx")
    setup = """const trainer = await Trainer.load(ort, "step.onnx"), row = (...data) => ({ data, dims: [1, 2] });
        const batch = { x: { data: [1, 2, 3, 4, 5, 6, 7, 8], dims: [1, 2, 4] }, attention_mask: row(1, 0) };"""
    cases = {"trainer.step({ ...batch, target: row(2, 9) })": "none"}
    assert_messages(node, setup, cases | {"trainer.step({ ...batch, target: row(9, 2) })": "'z' has 3 classes"})


def test_tokens_are_checked_against_their_table(node, tmp_path):
    text = "g (int64[N] x) => (float[N, 3] y) { i = Cast<to = 6>(x)  e = Gather(table, i)  y = MatMul(e, w) }"
    write_problem(tmp_path, parse(text, table=random(5, 2), w=random(2, 3)), "--wrt=w")
    setup = """const trainer = await Trainer.load(ort, "step.onnx", { inference: "fed.onnx" });
        const one = (number) => ({ data: [number], dims: [1] });"""
    cases = {
        "trainer.step({ x: one(4), target: one(0) })": "none",
        "trainer.step({ x: one(5), target: one(0) })": "holds 5, but its table has 5 rows",
        "trainer.predict({ x: one(-6) })": "holds -6",
    }
    assert_messages(node, setup, cases)


def test_a_batch_is_copied_when_the_call_is_made(node, tmp_path):
    write_problem(tmp_path, classifier())
    outcomes = node("""const trainer = await Trainer.load(ort, "step.onnx");
        const batch = await readTensors("batch.safetensors"), first = trainer.step(batch);
        batch.x.data.fill(NaN);
        return Promise.all([first, trainer.step(batch)]);""")
    assert [outcome["applied"] for outcome in outcomes] == [True, False]


@pytest.mark.parametrize(
    ("flag", "remedy"), [("--dropout=on", "--dropout off"), ("--dropout=off", "--batchnorm frozen")]
)
def test_evaluate_refuses_a_model_that_has_lost_its_marks(flag, remedy, node, tmp_path):
    step = write_problem(tmp_path, with_modes(), flag) / "step.onnx"
    step.write_bytes(step.read_bytes().replace(b"at_inference", b"at_xxxxxxxxx"))
    setup = 'const trainer = await Trainer.load(ort, "step.onnx"), batch = await readTensors("batch.safetensors");'
    assert_messages(node, setup, {"trainer.evaluate(batch)": remedy, "trainer.step(batch)": "none"})


def test_the_types_hold_for_a_user(project):
    (project / "typed.ts").write_text(TYPED)
    flags = ["--strict", "--noEmit", "--ignoreConfig", "--module", "nodenext", "--types", "node"]
    npm("exec", "--no", "--", "tsc", *flags, project / "typed.ts", cwd=PACKAGE)


def test_the_manuals_example_learns(project, digits, example):
    page, folder = (ROOT / "docs" / "apps.md").read_text(), shutil.copytree(digits, project / "digits")
    (folder / "train.js").write_text(re.findall(r"```js\n(.*?)```", page, re.DOTALL)[0])
    state = folder / "step.state.safetensors"
    succeeds("export", folder / "digits.onnx", state, "--weights=inputs", "-o", folder / "predict.onnx")
    call(["node", "train.js"], folder)
    succeeds("export", folder / "digits.onnx", folder / "trained.safetensors", "-o", folder / "trained.onnx")
    assert example["accuracy"](folder, folder / "trained.onnx") >= 0.93
