"""Running models on onnxruntime-web's WebGPU providers, in headless Chromium with a software adapter."""

import contextlib
import functools
import http.server
import json
import os
import queue
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from tests.runtime.needs import require
from tests.support.models import ROOT, as_proto

JSEP, NATIVE = "ort.min.mjs", "ort.webgpu.min.mjs"  # What "onnxruntime-web" and "onnxruntime-web/webgpu" import

_PAGE = """<script type="module">
    const ort = await import("./dist/" + location.hash.slice(1));
    const bytes = async (file) => new Uint8Array(await (await fetch(file, { cache: "no-store" })).arrayBuffer());
    const post = (file, body) => fetch(file, { method: "POST", body });
    const views = { float32: Float32Array, float16: Float16Array, float64: Float64Array, int64: BigInt64Array,
                    int32: Int32Array, int8: Int8Array, uint8: Uint8Array, bool: Uint8Array };
    let log, kept;
    console.log = console.info = console.warn = console.error = (line) => log.push(line);
    ort.env.wasm.numThreads = 1;
    for (let error; !error; ) {
        const { inputs, options } = await (await post("next")).json(), feeds = {}, outputs = [];
        log = [];
        try {
            for (const [index, [name, type, dims]] of inputs.entries())
                feeds[name] = new ort.Tensor(type, new views[type]((await bytes(`in${index}`)).buffer), dims);
            const settings = { executionProviders: ["webgpu"], logSeverityLevel: 1, ...options };
            const session = await ort.InferenceSession.create(await bytes("model"), settings);
            for (const [name, y] of Object.entries(await session.run(feeds)))
                await post(`out${outputs.push([name, y.type, y.dims]) - 1}`, y.data);
            // Compiled shaders last as long as some session does.
            kept ? await session.release() : (kept = session);
        } catch (thrown) {
            error = String(thrown);
        }
        await post("done", JSON.stringify({ outputs, error, log: log.join("\\n") }));
    }
    location.reload();
</script>"""
_FLAGS = (
    "--headless --enable-unsafe-webgpu --use-webgpu-adapter=swiftshader --disable-gpu-watchdog --no-proxy-server "
    "--no-first-run --disable-quic --disable-background-networking --disable-component-update --disable-sync "
    "--js-flags=--liftoff-only"
)


class WebError(Exception):
    def __init__(self, message, log):
        super().__init__(message)
        self.log = log


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = self.server.jobs.get() if self.path == "/next" else ""
        if self.path == "/done":
            self.server.results.put(json.loads(body))
        elif self.path.startswith("/out"):
            Path(self.directory, self.path[1:]).write_bytes(body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def browser(build):
    """Gives `run(model, feeds, **session_options)`, which returns the outputs and the log."""
    chromium = require(shutil.which("chromium"), "chromium on PATH")
    installed = [*ROOT.glob("js/node_modules/onnxruntime-web"), *ROOT.glob("examples/*/node_modules/onnxruntime-web")]
    package, *_ = require(installed, "onnxruntime-web, which `make test-all` installs")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        site = Path(folder)
        (site / "dist").symlink_to(package / "dist")
        (site / "index.html").write_text(_PAGE)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
        server.jobs, server.results = queue.Queue(), queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*_FLAGS.split(), f"--user-data-dir={site / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command = [chromium, *flags, f"http://127.0.0.1:{server.server_port}/#{build}"]
        with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
            try:
                yield functools.partial(_run, site, server)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
                server.shutdown()
                server.socket.close()


def _run(site, server, model, feeds, **options):
    (site / "model").write_bytes(as_proto(model).SerializeToString())
    for index, x in enumerate(feeds.values()):
        (site / f"in{index}").write_bytes(x.tobytes())
    inputs = [[name, x.dtype.name, x.shape] for name, x in feeds.items()]
    server.jobs.put(json.dumps({"inputs": inputs, "options": options}))
    result = server.results.get(timeout=300)
    if "error" in result:
        raise WebError(result["error"], result["log"])
    outputs = enumerate(result["outputs"])
    return {name: np.fromfile(site / f"out{i}", dtype).reshape(dims) for i, (name, dtype, dims) in outputs}, result[
        "log"
    ]
