"""Running JavaScript, in Node and in headless Chromium, and the problems that it trains in both."""

import contextlib
import functools
import http.server
import json
import shutil
import subprocess
import threading

import numpy as np
import safetensors.numpy

import onnx_autodiff as ad
from tests.runtime.needs import require
from tests.runtime.problems import cross_entropy, labelled
from tests.support.command import succeeds
from tests.support.models import ROOT, run, write

PACKAGE, PAGE = ROOT / "js", ROOT / "examples" / "browser"
FLAGS = [
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-gpu-watchdog"),
    *("--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    "--js-flags=--no-wasm-tier-up --no-wasm-dynamic-tiering",  # The runs are too short for optimizing to pay.
]
STEPS, RATE = 12, 0.05
# No call waits for the one before it. `save` comes in the middle too, since it moves the state off a GPU.
SCENARIO = f"""async (ort, {{ Trainer, readTensors }}, folder, session) => {{
    const trainer = await Trainer.load(ort, `${{folder}}/step.onnx`, {{ inference: `${{folder}}/fed.onnx`, session }});
    const batch = await readTensors(`${{folder}}/batch.safetensors`);
    const steps = () => Promise.all(Array.from({{ length: {STEPS // 2} }}, () => trainer.step(batch, {RATE})));
    const [first, , , second, loss, {{ y }}, state] = await Promise.all([
        steps(), trainer.evaluate(batch), trainer.save(), steps(),
        trainer.evaluate(batch), trainer.predict(batch), trainer.save(), trainer.dispose(),
    ]);
    const y_bytes = new Uint8Array(y.data.buffer, y.data.byteOffset, y.data.byteLength);
    return {{ steps: [...first, ...second], loss, y: [...y_bytes], state: [...state] }};
}}"""


def npm(*arguments, cwd):
    require(shutil.which("npm") and (PAGE / "node_modules" / "onnx-autodiff").is_dir(), "`make install-web`")
    return call(["npm", *arguments], cwd)


def call(arguments, cwd):
    done = subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_node(project, body):
    """What this body of an async function returns. It imports from the packages of `project`."""
    program = f"console.log(JSON.stringify(await (async () => {{ {body} }})() ?? null));"
    return json.loads(call(["node", "--input-type=module", "--eval", program], project))


def in_chromium(site, body):
    """As `in_node`, with Playwright's `page` at the folder `site`."""
    chromium = require(shutil.which("chromium"), "chromium on PATH")
    with _served(site) as address:
        return in_node(
            PACKAGE,
            f"""const {{ chromium }} = await import("playwright-core");
            const browser = await chromium.launch({json.dumps({"executablePath": chromium, "args": FLAGS})});
            try {{
                const page = await browser.newPage();
                page.setDefaultTimeout(500_000);
                await page.goto("{address}");
                {body}
            }} finally {{ await browser.close(); }}""",
        )


@contextlib.contextmanager
def _served(site):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def write_problem(folder, source, *flags, dtype=np.float32, data=None):
    """A classifier's step, its inference model and a batch. `data` names a file for the source's weights."""
    source = write(source, folder / "source.onnx", data)
    succeeds("grad", source, "--loss=cross-entropy", "--optimizer=adam", *flags, "-o", folder / "step.onnx")
    succeeds("export", source, folder / "step.state.safetensors", "--weights=inputs", "-o", folder / "fed.onnx")
    batch = labelled(16)
    safetensors.numpy.save_file(batch | {"x": batch["x"].astype(dtype)}, folder / "batch.safetensors")
    return folder


def assert_trained_as_in_python(folder, result, tolerance=1e-4):
    """`result` is that of `SCENARIO`. The losses agree only if the masks of Dropout do."""
    batch, state = safetensors.numpy.load_file(folder / "batch.safetensors"), folder / "trained.safetensors"
    trainer = ad.Trainer(folder / "step.onnx", threads=1)
    losses = [trainer.step(batch, RATE) for _ in range(STEPS)]
    np.testing.assert_allclose([step["loss"] for step in result["steps"]], losses, atol=tolerance)
    state.write_bytes(bytes(result["state"]))
    saved = ad.Trainer(folder / "step.onnx", state).state
    assert saved["optimizer.step"] == sum(step["applied"] for step in result["steps"]) > STEPS // 2

    succeeds("export", folder / "source.onnx", state, "-o", folder / "trained.onnx")
    before, after = (run(folder / name, x=batch["x"])["y"] for name in ("source.onnx", "trained.onnx"))
    np.testing.assert_allclose(np.frombuffer(bytes(result["y"]), after.dtype), after.ravel(), atol=tolerance)
    np.testing.assert_allclose(result["loss"], cross_entropy(after, batch["target"]), atol=tolerance)
    assert result["loss"] < cross_entropy(before, batch["target"])
