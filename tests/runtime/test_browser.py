"""The JavaScript package and the example page, in headless Chromium. WebGPU runs in software."""

import json

import numpy as np
import pytest
import safetensors.numpy

import onnx_autodiff as ad
from tests.runtime.javascript import PAGE, SCENARIO, assert_trained_as_in_python, in_chromium, write_problem
from tests.runtime.needs import require
from tests.runtime.problems import cross_entropy, wide, with_modes
from tests.support.command import succeeds
from tests.support.models import run

pytestmark = pytest.mark.external

# Counts the GPU buffers that are alive, and the bytes that each step moves to the CPU and back.
METER = """async (ort, { Trainer, readTensors }, folder, session) => {
    const [buffers, moved, spy] = [new Set(), { bytes: 0 }, (Class, name, note) => {
        const real = Class.prototype[name];
        Class.prototype[name] = function (...given) {
            const result = real.apply(this, given);
            note.call(this, result, ...given);
            return result;
        };
    }];
    spy(GPUDevice, "createBuffer", (buffer, { usage }) => usage & GPUBufferUsage.STORAGE && buffers.add(buffer));
    spy(GPUBuffer, "destroy", function () { buffers.delete(this); });
    spy(GPUBuffer, "getMappedRange", (range) => (moved.bytes += range.byteLength));
    spy(GPUQueue, "writeBuffer", (_, { usage }, at, data, from, size) =>
        (moved.bytes += usage & GPUBufferUsage.UNIFORM ? 0 : (size ?? data.byteLength)));
    const trainer = await Trainer.load(ort, `${folder}/step.onnx`, { inference: `${folder}/fed.onnx`, session });
    const batch = await readTensors(`${folder}/batch.safetensors`);
    const spoiled = { ...batch, x: { ...batch.x, data: batch.x.data.map(() => NaN) } };
    const rounds = [];
    for (let round = 0; round < 8; round++) {
        await trainer.step(batch);
        moved.bytes = 0;
        await trainer.step(batch);
        const { bytes } = moved;
        await trainer.save();
        await trainer.step(batch, 0);
        const [loss, { applied }] = [await trainer.evaluate(batch), await trainer.step(spoiled)];
        await trainer.predict(batch);
        rounds.push({ bytes, buffers: buffers.size, applied, isKept: loss === (await trainer.evaluate(batch)) });
    }
    await trainer.dispose();
    return rounds;
}"""


@pytest.fixture
def site(tmp_path):
    require((PAGE / "node_modules" / "onnx-autodiff" / "dist").is_dir(), "`make install-web`")
    for file in PAGE.iterdir():
        if file.name != "digits":
            (tmp_path / file.name).symlink_to(file)
    return tmp_path


def in_page(site, build, provider, *calls):
    """The results of these functions, each for its folder."""
    results = ", ".join(f"await ({function})(ort, ad, '{folder.name}', session)" for function, folder in calls)
    program = f"""(async () => {{
        const ort = await import("./node_modules/onnxruntime-web/dist/{build}.min.mjs");
        const [ad, session] = [await import("onnx-autodiff"), {{ executionProviders: ["{provider}"] }}];
        return [{results}];
    }})()"""
    return in_chromium(site, f"return await page.evaluate({json.dumps(program)});")


def test_the_package_trains_as_python_does_on_wasm(site):
    problems = {
        write_problem(site / "external", wide(), "--lora=w2", data="weights"): 1e-4,
        write_problem(site / "half", with_modes("float16", np.float16), "--compact-state", dtype=np.float16): 2e-2,
        write_problem(site / "double", wide("double", np.float64), dtype=np.float64): 1e-9,
    }
    results = in_page(site, "ort.wasm", "wasm", *((SCENARIO, folder) for folder in problems))
    for (folder, tolerance), result in zip(problems.items(), results, strict=True):
        assert_trained_as_in_python(folder, result, tolerance)


@pytest.mark.parametrize("build", ["ort.webgpu", "ort"])
def test_on_webgpu_the_state_stays_there_and_no_buffer_leaks(build, site):
    folder = write_problem(site / "wide", wide(), "--target=webgpu", data="weights")
    half = write_problem(site / "half", wide("float16", np.float16), dtype=np.float16)
    # SwiftShader has no float16, and the default build would go on with zeros.
    refusal = f"(...given) => ({SCENARIO})(...given).then(() => 'none', String)"
    rounds, result, message = in_page(site, build, "webgpu", (METER, folder), (SCENARIO, folder), (refusal, half))
    assert_trained_as_in_python(folder, result)
    smallest = min(x.nbytes for x in ad.initial_state(folder / "step.onnx").values() if x.ndim)
    assert all(0 < each["bytes"] < smallest and each["isKept"] and not each["applied"] for each in rounds), rounds
    assert 0 < rounds[-1]["buffers"] <= rounds[len(rounds) // 2]["buffers"], rounds
    assert "f16" in message


def shortened(path, count):
    """WebGPU is slow in software."""
    arrays = {name: x[:count] for name, x in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(arrays, path)
    return arrays


@pytest.mark.parametrize("backend", ["wasm", "webgpu"])
def test_the_page_learns(backend, site, example):
    example["write"](folder := site / "digits")
    train, test = shortened(folder / "train.safetensors", 320), shortened(folder / "test.safetensors", 32)
    source, step, state = folder / "digits.onnx", folder / "step.onnx", site / "trained.safetensors"
    succeeds(
        "grad", source, "--loss=cross-entropy", "--optimizer=adamw", "--target=webgpu", "--compact-state", "-o", step
    )
    succeeds("export", source, folder / "step.state.safetensors", "--weights=inputs", "-o", folder / "predict.onnx")
    shown = in_chromium(
        site,
        f"""await page.check("[value={backend}]");
        await page.fill("[name=epochs]", "1");
        await page.click("button");
        await page.waitForSelector("#download, #error >> visible=true");
        if (await page.isVisible("#error")) throw new Error(await page.textContent("#error"));
        const [download] = await Promise.all([page.waitForEvent("download"), page.click("#download")]);
        await download.saveAs({json.dumps(str(state))});
        const texts = await Promise.all(["#held-out", "#accuracy"].map((id) => page.textContent(id)));
        return [...texts.map(parseFloat), await page.$eval("polyline", (line) => line.points.length)];""",
    )
    succeeds("export", source, state, "-o", site / "trained.onnx")
    before, after = (run(model, image=test["image"])["logits"] for model in (source, site / "trained.onnx"))
    loss, accuracy = cross_entropy(after, test["target"]), 100 * np.mean(after.argmax(1) == test["target"])
    assert shown == [pytest.approx(loss, abs=1e-3), pytest.approx(accuracy, abs=0.051), 10]
    trainer = ad.Trainer(step, threads=1)
    for first in range(0, len(train["target"]), 32):
        trainer.step({name: x[first : first + 32] for name, x in train.items()}, 0.003)
    assert loss == pytest.approx(trainer.evaluate(test), abs=1e-2)
    assert loss < 0.9 * cross_entropy(before, test["target"])  # After ten steps, the running statistics still lag.
