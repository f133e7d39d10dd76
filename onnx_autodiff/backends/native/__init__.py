"""Kernels that are written in C for one step model, and compiled for this machine as the model is loaded."""
