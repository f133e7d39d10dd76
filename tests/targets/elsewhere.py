"""Running models on another runtime, in a process of its own. As a script, this file is that process."""

import importlib
import os
import pickle
import subprocess
import sys

# Left to itself, OpenVINO rounds to bfloat16, and quantizes what meets a quantized weight.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "INFERENCE_NUM_THREADS": 1}


class Failure(Exception):
    """The runtime said that it cannot load or run a model, or crashed."""


class Elsewhere:
    def __init__(self, package, environment=None):
        self._command, self._environment, self._process = [sys.executable, "-P", __file__, package], environment, None

    def run(self, model, feeds):
        pipe = subprocess.PIPE
        self._process = self._process or subprocess.Popen(self._command, stdin=pipe, stdout=pipe, env=self._environment)
        pickle.dump((model.SerializeToString(), feeds), self._process.stdin)
        self._process.stdin.flush()
        try:
            results = pickle.load(self._process.stdout)
        except EOFError:
            results = "it crashed"
            self.close()
        if isinstance(results, str):
            raise Failure(results)
        return results

    def close(self):
        if self._process is not None:
            self._process.communicate()
        self._process = None


def on_onnxruntime(package, model, feeds):
    session = package.InferenceSession(model, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def on_openvino(package, model, feeds):
    core = package.Core()
    compiled = core.compile_model(core.read_model(model), "CPU", EXACT)
    results = compiled({port: feeds[name] for port in compiled.inputs for name in port.names & feeds.keys()})
    return {name: array for port, array in results.items() for name in port.names}


def serve(name):
    sys.modules.update(dict.fromkeys(["openvino.tools.ovc", "openvino_telemetry"]))  # They report over the network.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Runtimes print, too.
    package = importlib.import_module(name)
    while sys.stdin.buffer.peek(1):
        job = pickle.load(sys.stdin.buffer)
        try:
            reply = globals()[f"on_{name}"](package, *job)
        except Exception as error:
            reply = str(error)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
