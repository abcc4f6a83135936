"""Runs a training step and rolls back its effects, in order to trace it or to compare two implementations of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchrl_suf.compilation.tracing import Step
from torchrl_suf.core.seeds import preserve_rng_state

INPUT_PERTURBATIONS = [bits * 2**-9 for bits in range(1, 7)]  # relative, around the precision of bf16
ROUNDING_MARGIN = 10  # the perturbations give only a few samples of the rounding error
MAX_SHRINKAGE, MAX_RETRIES = 0.3, 6


class _WriteJournal(TorchDispatchMode):
    """Saves a copy of each preexisting tensor before the first write to it."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[object, tuple[Tensor, Tensor]] = {}
        self._temporary_addresses: set[int] = set()

    def __torch_dispatch__(
        self, func: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        schema = func._schema
        arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        for argument in schema.arguments:
            # The schema of batch normalization does not declare its writes.
            if argument.is_write or argument.name in ("running_mean", "running_var"):
                for tensor in _find_tensors(arguments.get(argument.name)):
                    view_key = (tensor.data_ptr(), tensor.shape, tensor.stride())
                    if view_key not in self.saved and get_storage_address(tensor) not in self._temporary_addresses:
                        self.saved[view_key] = (tensor.detach(), tensor.detach().clone())
        result = func(*args, **(kwargs or {}))
        input_addresses = set(map(get_storage_address, _find_tensors(arguments)))
        self._temporary_addresses |= set(map(get_storage_address, _find_tensors(result))) - input_addresses
        return result


def _find_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def get_storage_address(tensor: Tensor) -> int:
    """Return the address of the storage of `tensor`, which all its views share."""
    return tensor.untyped_storage().data_ptr()


def find_mutated_tensors(step: Step, batch: Sequence[Tensor]) -> list[Tensor]:
    """Run `step`, roll back its writes, and return the preexisting tensors that it mutated."""
    journal = _WriteJournal()
    try:
        with preserve_rng_state(), journal:
            step(*(tensor.clone() for tensor in batch))
    finally:
        for tensor, original in reversed(journal.saved.values()):
            tensor.copy_(original)
    return [tensor for tensor, _ in journal.saved.values()]


@contextmanager
def preserve_state(mutated_tensors: Sequence[Tensor]) -> Iterator[None]:
    """Restore `mutated_tensors` and the RNG state on exit."""
    originals = [tensor.clone() for tensor in mutated_tensors]
    try:
        with preserve_rng_state():
            yield
    finally:
        for tensor, original in zip(mutated_tensors, originals, strict=True):
            tensor.copy_(original)


def check_equivalence(
    reference: Step,
    candidate: Step,
    mutated_tensors: Sequence[Tensor],
    batch: Sequence[Tensor],
    tolerance: float,
    allow_rounding: bool = False,
) -> bool:
    """Return whether two steps give the same outputs and mutations, leaving all state unchanged.

    Args:
        reference: The trusted step.
        candidate: The step to verify.
        mutated_tensors: The tensors that the steps write to.
        batch: The inputs of both steps.
        tolerance: The allowed error, as a fraction of the norm of each output or of each tensor's change.
        allow_rounding: Also accept `ROUNDING_MARGIN` times the error that perturbing `batch` causes in `reference`,
            provided that `candidate` changes the tensor. A gradient can consist entirely of rounding error, as for a
            bias before batch normalization.
    """

    def run_step(step: Step, perturbation: float = 0) -> list[Tensor]:
        with preserve_state(mutated_tensors):
            outputs = step(*(t * (1 - perturbation) if t.is_floating_point() else t.clone() for t in batch))
            return [t.to(torch.promote_types(t.dtype, torch.float32), copy=True) for t in (*mutated_tensors, *outputs)]

    expected_values, actual_values = run_step(reference), run_step(candidate)
    initial_values = [*mutated_tensors, *map(torch.zeros_like, expected_values[len(mutated_tensors) :])]
    comparisons = zip(initial_values, expected_values, actual_values, strict=True)
    perturbed_results: list[list[Tensor]] = []  # computed at the first mismatch
    for index, (initial, expected, actual) in enumerate(comparisons):
        error = (actual - expected).norm()
        max_error = tolerance * (expected - initial).norm() + 1e-6 * expected.norm() + 1e-6
        if error <= max_error or expected.isnan().any():  # a NaN in the reference is not an error of the candidate
            continue
        if not allow_rounding or not (actual != initial).any():
            return False
        perturbed_results = perturbed_results or [run_step(reference, amount) for amount in INPUT_PERTURBATIONS]
        if not any(error <= ROUNDING_MARGIN * (result[index] - expected).norm() for result in perturbed_results):
            return False
    return True


def check_equivalence_with_retries(
    reference: Step, candidate: Step, mutated_tensors: Sequence[Tensor], batch: Sequence[Tensor], tolerance: float
) -> bool:
    """Run `check_equivalence` with `allow_rounding`, and on a mismatch retry with randomly scaled state and inputs.

    Near a minimum of the loss, the bias from bf16 rounding dominates the gradient. Scaling moves away from the minimum.
    """
    batch = [tensor.clone() for tensor in batch]
    with preserve_state(mutated_tensors):
        for _ in range(1 + MAX_RETRIES):
            if check_equivalence(reference, candidate, mutated_tensors, batch, tolerance, allow_rounding=True):
                return True
            for tensor in filter(torch.is_floating_point, (*mutated_tensors, *batch)):
                tensor.mul_(torch.empty_like(tensor).uniform_(1 - MAX_SHRINKAGE, 1))  # factors below 1 respect bounds
    return False
