"""Runs a traced network in NumPy, because torch's dispatch overhead dominates for a single observation."""

import operator
from collections.abc import Callable
from functools import partial, update_wrapper

import numpy as np
import torch
from torch import Tensor

from torchrl_suf.compilation.tracing import trace_step
from torchrl_suf.core.arrays import clip
from torchrl_suf.core.seeds import preserve_rng_state

aten = torch.ops.aten


def _addmm(bias: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.vecdot(left[:, None], right.T) + bias  # `@` would start BLAS threads that compete with torch's


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def _lerp(start: np.ndarray, end: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return start * (1 - weight) + end * weight  # exact at weights 0 and 1


def _split(x: np.ndarray, size: int, dim: int) -> list[np.ndarray]:
    x = x.swapaxes(0, dim)
    return [x[start : start + size].swapaxes(0, dim) for start in range(0, len(x), size)]


def _layer_norm(x: np.ndarray, shape: list[int], weight: None, bias: None, eps: float) -> tuple[np.ndarray, ...]:
    centered = x - x.mean(-1, keepdims=True)
    return (centered / np.sqrt(np.square(centered).mean(-1, keepdims=True) + eps),)


def _randn_like(x: np.ndarray, pin_memory: bool) -> np.ndarray:
    return torch.randn(x.shape).numpy()  # runs seed and checkpoint torch's generator, not NumPy's


def _wrap_ufunc(ufunc: np.ufunc) -> Callable[..., object]:
    """FX code generation reads `__module__`, which the ufuncs of NumPy 2.0 lack."""
    return ufunc if hasattr(ufunc, "__module__") else update_wrapper(partial(ufunc), ufunc)


NUMPY_OPS: dict[object, Callable[..., object]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.addmm.default: _addmm,
    aten.t.default: np.transpose,
    aten.native_layer_norm.default: _layer_norm,
    aten.relu.default: _relu,
    aten.tanh.default: _wrap_ufunc(np.tanh),
    aten.asinh.default: _wrap_ufunc(np.arcsinh),
    aten.exp.default: _wrap_ufunc(np.exp),
    aten.clamp.default: clip,
    aten.clamp.Tensor: clip,
    aten.lerp.Tensor: _lerp,
    aten.split.Tensor: _split,
    aten.view.default: np.reshape,
    aten._unsafe_view.default: np.reshape,
    aten.randn_like.default: _randn_like,
    operator.getitem: operator.getitem,
}


def convert_to_numpy_function(
    function: Callable[[Tensor], Tensor], shape: tuple[int, ...]
) -> Callable[[np.ndarray], np.ndarray]:
    """Convert `function` to a NumPy function of float32 arrays of the given `shape`.

    The result shares memory with the weights of `function`, so it reflects in-place updates to them.
    """
    no_autocast = torch.autocast("cpu", enabled=False)  # the caller may have enabled autocast
    with torch.inference_mode(False), torch.no_grad(), no_autocast, preserve_rng_state():
        module, state = trace_step(function, [torch.zeros(shape)])
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = NUMPY_OPS[node.target]
    module.recompile()
    return partial(module.forward, *(tensor.numpy() for tensor in state))
