"""Python code that makes a `fit` process signal itself at a chosen moment."""

AT_A_STEP = """
import os, signal
from onnx_autodiff.runtime.progress import Position
from onnx_autodiff.runtime.ranks import launched
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
add_step = Position.add_step
def add_step_and_signal(position, outcome):
    add_step(position, outcome)
    if position.steps == {step} and launched().rank == {rank}:
        os.kill(os.getpid(), signal.{name})
Position.add_step = add_step_and_signal
"""

HALFWAY_THROUGH_A_CHECKPOINT = """
import itertools, os, signal, safetensors.numpy
save_file, numbers = safetensors.numpy.save_file, itertools.count(1)
def save_half(tensors, path, metadata):
    save_file(tensors, path, metadata)
    if next(numbers) == {number}:
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
safetensors.numpy.save_file = save_half
"""
