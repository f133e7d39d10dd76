"""Adapters between a state and PEFT's folder."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from onnx_autodiff.edits.module_names import Piece, Rows
from onnx_autodiff.errors import FileError, UsageError
from onnx_autodiff.graph import state as state_files
from onnx_autodiff.graph.state import ALPHA, DOWN, UP
from onnx_autodiff.graph.tensors import Array

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_([AB])\.weight")
# With these, the adapter is no sum of the weight and a product, or not for the weight as it was published.
_UNSUPPORTED = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens", "arrow_config", "use_bdlora")
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")

Factors = dict[str, tuple[Array, Array]]  # By matrix: A, and B times the adapter's scale


def factors_in(state: Mapping[str, Array], option: str) -> Factors:
    """It refuses a state that has trained anything else."""
    factors = {
        name: (np.asarray(state[name + DOWN]), state[name + UP] * (state[ALPHA] / len(state[name + DOWN])))
        for name in (key.removesuffix(DOWN) for key in state if key.endswith(DOWN))
    }
    trained = (key for key in state if not (key.startswith("optimizer.") or state_files.is_slot(key, state)))
    if (others := [key for key in trained if key.rpartition(".")[0] not in factors]) or not factors:
        holds = f"also holds '{others[0]}'" if factors else "holds no adapters"
        raise UsageError(f"{option} writes only adapters, and the state {holds}. Train with --lora alone.")
    return factors


def to_peft(factors: Factors, pieces: Sequence[Piece], alpha: float) -> dict[str, bytes]:
    """The files of the folder."""
    if nameless := sorted(factors.keys() - {piece.weight.name for piece in pieces}):
        raise UsageError(
            "--format peft needs each matrix's module in PyTorch, and the file does not show that of "
            f"{', '.join(nameless)}. Export the model with its node names, or keep the builder's genai_config.json."
        )
    modules = _regrouped(factors, ((piece.weight, piece.module, piece.count) for piece in pieces))
    alpha, rank = alpha or 1, statistics.mode(len(down) for down, _ in modules.values())
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": np.ascontiguousarray(factor, np.float32)
        for module, (down, up) in modules.items()
        for letter, factor in (("A", down), ("B", up * (len(down) / alpha)))
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": sorted(modules)}
    ranks = {module: len(down) for module, (down, _) in modules.items() if len(down) != rank}
    text = json.dumps(config | {"rank_pattern": ranks, "inference_mode": True}, indent=2)
    return {WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}), CONFIG: text.encode()}


def from_peft(folder: Path, pieces: Sequence[Piece]) -> dict[str, Array]:
    """As a state, which fits any copy of the model."""
    modules, alpha = _read(folder)
    own = {piece.module.name for piece in pieces}
    names = {module: _counterpart(module, own) for module in modules}
    if lost := [module for module, name in names.items() if name is None]:
        raise UsageError(
            f"{folder} adapts modules that the model does not show: {', '.join(lost)}. Give its own model."
        )
    factors = {str(names[module]): pair for module, pair in modules.items()}
    for piece in pieces:
        if piece.module.name in factors and len(factors[piece.module.name][1]) != piece.module.total:
            raise UsageError(f"'{piece.module.name}' has another size in {folder}. Give its own model.")
    weights = _regrouped(factors, ((piece.module, piece.weight, piece.count) for piece in pieces))
    state = {name + DOWN: down for name, (down, _) in weights.items()}
    return (
        state
        | {name + UP: up * (len(down) / alpha) for name, (down, up) in weights.items()}
        | {ALPHA: np.array(alpha, np.float32)}
    )


def _regrouped(factors: Factors, moves: Iterable[tuple[Rows, Rows, int]]) -> Factors:
    """A matrix that is put together from several adapted ones gets the sum of their ranks."""
    ups: dict[str, dict[str, Array]] = defaultdict(dict)
    for origin, goal, count in moves:
        if origin.name in factors:
            up = factors[origin.name][1]
            placed = ups[goal.name].setdefault(origin.name, np.zeros((goal.total, *up.shape[1:]), up.dtype))
            placed[goal.start : goal.start + count] = up[origin.start : origin.start + count]
    return {
        name: (np.concatenate([factors[origin][0] for origin in parts]), np.concatenate([*parts.values()], 1))
        for name, parts in ups.items()
    }


def _counterpart(module: str, own: set[str]) -> str | None:
    """One of the two models may wrap the other, as a classifier does its encoder."""
    wrapped = [name for name in own if f".{name}".endswith(f".{module}") or module.endswith(f".{name}")]
    return module if module in own else wrapped[0] if len(wrapped) == 1 else None


def _read(folder: Path) -> tuple[Factors, float]:
    try:
        config: dict[str, Any] = dict(json.loads((folder / CONFIG).read_bytes()))
        tensors = safetensors.numpy.load_file(folder / WEIGHTS)
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot read the adapter in {folder}: {error}. Give a folder that PEFT saved.") from error
    odd = [key for key in _UNSUPPORTED if config.get(key)] + [key for key in tensors if not _KEY.fullmatch(key)]
    odd += ["peft_type"] * (config.get("peft_type") != "LORA")
    odd += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(_CHANGING_THE_BASE)
    if odd or not tensors:
        cause = f"its {odd[0]} is not supported" if odd else "it is empty"
        raise UsageError(f"{folder} holds no plain LoRA adapter: {cause}. Merge it in PyTorch, and export that.")

    def pair(module: str) -> tuple[Array, Array]:
        down, up = (tensors.get(f"{_PREFIX}{module}.lora_{letter}.weight") for letter in "AB")
        if down is None or up is None or min(down.ndim, up.ndim) < 2 or len(down) != up.shape[1]:
            raise FileError(f"the two factors of '{module}' in {folder} do not fit. Save the adapter again.")
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        scale = next(own, config.get("lora_alpha", 8)) / (
            math.sqrt(len(down)) if config.get("use_rslora") else len(down)
        )
        return down.astype(np.float32), up.astype(np.float32) * np.float32(scale)

    return {module: pair(module) for module in dict.fromkeys(_KEY.sub(r"\1", key) for key in tensors)}, config.get(
        "lora_alpha"
    ) or 1
