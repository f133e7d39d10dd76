"""`python -m onnx_autodiff` is the command."""

import importlib

if __name__ == "__main__":
    # The command line installs inside this package from a folder of its own, where a type checker cannot follow.
    importlib.import_module("onnx_autodiff.cli.main").main()
