"""Does the job that lies beside it. The Poplar SDK's Python 3.8 runs this, so it imports nothing of ours."""

import json
import os
import sys
from pathlib import Path


def main(folder: Path) -> None:
    import numpy as np
    import popart

    job, results = json.loads((folder / "job.json").read_text()), {}
    manager = popart.DeviceManager()
    ipu = manager.acquireAvailableDevice(1) if job["device"] == "ipu" else manager.createIpuModelDevice({"numIPUs": 1})
    if ipu is None:
        sys.exit("no IPU is free")
    if job["model"]:
        os.chdir(Path(job["model"]).parent)  # PopART looks for external data here, not beside the model.
        with np.load(folder / "feeds.npz") as arrays:
            feeds = {name: arrays[f"arr_{index}"] for index, name in enumerate(job["inputs"])}
        flow = popart.DataFlow(1, {name: popart.AnchorReturnType("ALL") for name in job["outputs"]})
        session = popart.InferenceSession(job["model"], flow, ipu)
        session.prepareDevice()
        results = session.initAnchorArrays()
        session.run(popart.PyStepIO(feeds, results))
    np.savez(folder / "results.npz", *(results[name] for name in job["outputs"]))


if __name__ == "__main__":
    try:
        main(Path(__file__).absolute().parent)
    except Exception as error:  # PopART, Poplar and the bindings each have their own types.
        sys.exit(" ".join(str(error).split())[:400])
