"""Calling `optimum_side.py` in a process that finds Optimum's packages first. `make install-optimum` installs them."""

import json
import os
import subprocess
import sys

from tests.runtime.needs import require
from tests.support.models import ROOT

PACKAGES = ROOT / "build" / "optimum"


def under_optimum(*calls):
    """Each call is a function's name and its arguments. Returns their results."""
    require(PACKAGES.is_dir(), "Optimum, from `make install-optimum`")
    done = subprocess.run(
        [sys.executable, "-m", "tests.comparisons.optimum_side"],
        input=json.dumps(calls, default=str),
        env=os.environ | {"PYTHONPATH": str(PACKAGES)},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(done.stdout.splitlines()[-1])
