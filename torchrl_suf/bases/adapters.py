"""One adapter per type of base policy, which passes it the observation and extracts the action."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, set_interaction_type
from torch import nn

from torchrl_suf.bases.introspection import has_base_class
from torchrl_suf.core.arrays import Array, Batch, get_first_leaf, to_numpy
from torchrl_suf.core.private_api import set_grad_enabled
from torchrl_suf.errors import InputError, import_extra

Converter = Callable[[Array], Array]
type UserPolicy = Any  # duck-typed: a callable, a module, or an object with `predict`


class FunctionAdapter:
    """Adapts any callable. It is stateful if it, or the object that it is a method of, has `reset()`."""

    is_network = False  # if true, batch elements are assumed independent when sampling prevents the test

    def __init__(self, policy: UserPolicy) -> None:
        self.policy = policy
        self.owner: UserPolicy = getattr(policy, "__self__", policy)
        self._is_module = isinstance(self.owner, nn.Module)
        self.recurrent_state: Batch = None  # returned by the policy, and passed to its next call

    @property
    def is_stateful(self) -> bool:
        """Whether the policy has a `reset()` method."""
        return callable(getattr(self.owner, "reset", None))

    def reset(self) -> None:
        """Clear the recurrent state, and call the policy's `reset()` if it has one."""
        self.recurrent_state = None
        if self.is_stateful:
            self.owner.reset()

    def get_converters(self, example: Array, has_connection: bool) -> list[Converter]:
        """Return the input conversions to try for an array like `example`, the most likely first."""
        if self._is_module:
            return [self._convert_for_module, to_numpy]
        is_on_gpu = isinstance(example, torch.Tensor) and not example.is_cpu
        return [_to_tensor, to_numpy] if is_on_gpu and not has_connection else [to_numpy, _to_tensor]

    def __call__(self, observation: Batch, batched: bool) -> Array:
        """Call `act` in evaluation mode and without gradients."""
        # In training mode, batch normalization would update the base.
        training_modules = [module for module in self.owner.modules() if module.training] if self._is_module else []
        was_grad_enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        for module in training_modules:
            module.training = False
        try:
            return self.act(observation, batched)
        finally:
            set_grad_enabled(was_grad_enabled)
            for module in training_modules:
                module.training = True

    def act(self, observation: Batch, batched: bool) -> Array:
        """Call the policy. `batched` states whether `observation` has a batch dimension."""
        return self.policy(observation)

    def _convert_for_module(self, array: Array) -> torch.Tensor:
        weight, tensor = next(self.owner.parameters(), None), torch.as_tensor(array)
        if weight is None:
            return _to_tensor(tensor)
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else tensor.dtype)


class ModuleAdapter(FunctionAdapter):
    """Adapts an `nn.Module` or an `OnnxModel`."""

    is_network = True


class TensorDictModuleAdapter(ModuleAdapter):
    """Adapts a `TensorDictModule`. Its outputs under `"next"` are its recurrent state."""

    def act(self, observation: Batch, batched: bool) -> Array:
        entries = observation if isinstance(observation, Mapping) else {self.policy.in_keys[0]: observation}
        inputs = TensorDict(entries, [len(get_first_leaf(observation))] if batched else [])
        if "is_init" in self.policy.in_keys:
            inputs["is_init"] = torch.full((*inputs.shape, 1), self.recurrent_state is None, device=inputs.device)
        if self.recurrent_state is not None:
            inputs.update(self.recurrent_state)
        with set_interaction_type(None):  # use the module's default, not the collector's exploration type
            outputs: TensorDictBase = self.policy(inputs)
        self.recurrent_state = outputs.get("next", None)
        return outputs["action" if "action" in outputs else self.policy.out_keys[-1]]


class PredictAdapter(FunctionAdapter):
    """Adapts an object with Stable-Baselines3's `predict` signature, called with `deterministic=True`."""

    is_network = True

    def get_converters(self, example: Array, has_connection: bool) -> list[Converter]:
        return [to_numpy]

    def act(self, observation: Batch, batched: bool) -> Array:
        state_kwargs = {} if self.recurrent_state is None else {"state": self.recurrent_state}
        action, self.recurrent_state = self.policy.predict(observation, deterministic=True, **state_kwargs)
        return action


class StableBaselinesAdapter(PredictAdapter):
    """Adapts a Stable-Baselines3 algorithm, applying its `VecNormalize` to the observations first."""

    def act(self, observation: Batch, batched: bool) -> Array:
        if (normalizer := self.policy.get_vec_normalize_env()) is not None:
            observation = normalizer.normalize_obs(observation)  # does not update the statistics
        return super().act(observation, batched)


def create_adapter(policy: UserPolicy) -> FunctionAdapter:
    """Return the adapter for the type of `policy`, or raise `InputError` if it is unsupported."""
    model = policy.__self__ if isinstance(policy, MethodType) and policy.__name__ == "predict" else policy
    if has_base_class(model, "stable_baselines3", "BaseAlgorithm"):
        return StableBaselinesAdapter(model)
    if has_base_class(model, "stable_baselines3", "BasePolicy"):
        return PredictAdapter(model)
    if isinstance(policy, TensorDictModuleBase):
        return TensorDictModuleAdapter(policy)
    if callable(getattr(policy, "predict", None)) and not isinstance(policy, type):
        return PredictAdapter(policy)
    if isinstance(policy, type) or not callable(policy):
        raise InputError(f"a base must be a function, a module, an object with predict, or a path; not {policy!r}")
    return ModuleAdapter(policy) if isinstance(policy, nn.Module | OnnxModel) else FunctionAdapter(policy)


class OnnxModel:
    """An ONNX model as a picklable callable. The entries of a dict observation feed the inputs of the same names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        onnx, _ = (import_extra(name, "an ONNX base", "onnx") for name in ("onnx", "onnxruntime"))
        try:
            model = onnx.load(Path(path).expanduser())  # includes external weight files
            self.__setstate__(model.SerializeToString())
        except Exception as error:  # onnx and onnxruntime errors have no common base class
            raise InputError(f"{path} cannot be read as ONNX: {error}") from error

    @classmethod
    def from_bytes(cls, content: bytes) -> OnnxModel:
        """Create a model from serialized `content`."""
        model = cls.__new__(cls)
        model.__setstate__(content)
        return model

    def __getstate__(self) -> bytes:
        return self.content

    def __setstate__(self, content: bytes) -> None:
        import onnx
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # leaves the CPU to the learner
        self.content = content
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        types = {value.name: value.type.tensor_type.elem_type for value in onnx.load_from_string(content).graph.input}
        names = [value.name for value in self._session.get_inputs()]
        self._dtypes = {name: onnx.helper.tensor_dtype_to_np_dtype(types[name]) for name in names}
        outputs = [value.name for value in self._session.get_outputs()]
        self._output = "action" if "action" in outputs else outputs[0]

    def __call__(self, observation: Batch) -> np.ndarray:
        entries = observation if isinstance(observation, Mapping) else {next(iter(self._dtypes)): observation}
        inputs = {name: np.asarray(entries[name], dtype) for name, dtype in self._dtypes.items()}
        return self._session.run([self._output], inputs)[0]


def _to_tensor(array: Array) -> torch.Tensor:
    tensor = torch.as_tensor(array)
    return tensor.float() if tensor.is_floating_point() else tensor
