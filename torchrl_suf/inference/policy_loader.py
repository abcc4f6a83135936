"""`load_policy` and `policy_decorator`: a run's policy, ready to act."""

import os
from collections.abc import Callable
from functools import update_wrapper
from typing import Literal

from torchrl_suf.bases.adapters import OnnxModel, UserPolicy
from torchrl_suf.core.seeds import preserve_rng_state
from torchrl_suf.core.storage import load_state, load_weights
from torchrl_suf.data.normalizer import Normalizer
from torchrl_suf.errors import InputError
from torchrl_suf.inference.algorithms import build_algorithm_config, build_residual_algorithm, build_residual_parts
from torchrl_suf.inference.stored_bases import find_base
from torchrl_suf.methods.action_adapter import DirectAdapter
from torchrl_suf.methods.builtin_methods import CLONING_MODELS
from torchrl_suf.methods.registry import find_specs
from torchrl_suf.networks import Networks
from torchrl_suf.policies.modules import ActorPolicy, ClonedPolicy, DecoratedPolicy, Policy, PolicyModule
from torchrl_suf.runs.directory import Config, Run


def load_policy(
    run: str | os.PathLike[str],
    which: Literal["best", "last"] = "best",
    *,
    explore: bool = False,
    networks: Networks | None = None,
    base: object = None,
) -> Policy:
    """Loads the policy of a run, on the CPU.

    Args:
        run: The run directory.
        which: The selected policy, which is the starting one unless a later one was shown to be better, or the latest.
        explore: Sample actions, as during collection.
        networks: The custom networks, if the run used any.
        base: The base, if the run decorated a Python object.
    """
    if which not in ("best", "last"):
        raise InputError(f"which must be 'best' or 'last', not {which!r}")
    run = Run.open(run)
    config = run.read_config()
    if not run.checkpoint.exists():
        raise InputError(f"{run.path} has no checkpoint yet")
    if config.command == "decorate":
        base = open_base(find_base(run, config, base))
    elif base is not None:
        raise InputError(f"{run.path} is a run of {config.command}, which has no base")
    stored = load_state(run.checkpoint, only="policies")["policies"]
    with preserve_rng_state():  # the initial weights are overwritten
        policy = _build_policy(config, stored.get("phase"), explore, networks or Networks(), base)
    load_weights(policy.module, stored[which] or stored["last"])
    return policy


def open_base(base: object) -> UserPolicy:
    """Loads the policy at `base` if that is a path. Any other object is returned unchanged."""
    if not isinstance(base, str | os.PathLike):
        return base
    return OnnxModel(base) if os.fspath(base).lower().endswith(".onnx") else load_policy(base)


def policy_decorator(
    run: str | os.PathLike[str], which: Literal["best", "last"] = "best"
) -> Callable[[object], Policy]:
    """A Python decorator that adds the residual of `run` to the base that the run decorated."""

    def add_residual(base: object) -> Policy:
        policy = load_policy(run, which, base=base)
        update_wrapper(policy, base, updated=())  # type: ignore[arg-type]
        return policy

    return add_residual


def _build_policy(config: Config, phase: str | None, explore: bool, networks: Networks, base: object) -> Policy:
    """Each `prepare` traces the single-observation path now, instead of at the first step of a control loop."""
    settings, spaces = config.settings, config.spaces
    if config.command == "decorate":
        algorithm, adapter = build_residual_algorithm(config, base)
        module = PolicyModule(algorithm.get_acting_actor(), adapter.normalizer, explore)
        module.prepare((1, adapter.input_size))
        return DecoratedPolicy(module, spaces, *build_residual_parts(settings, spaces, base))
    normalizer = Normalizer(spaces)
    if config.command == "imitate":
        module = PolicyModule(CLONING_MODELS[settings.model](spaces, settings), normalizer)
        module.prepare((1, module.actor.history, spaces.observation_size))
        return ClonedPolicy(module, spaces)
    phase = "pretrain" if phase == "pretrain" else "online"
    algorithm_class = find_specs(settings)[phase].algorithm_class
    config.require_networks(networks, roles=algorithm_class.policy_networks)
    direct_adapter = DirectAdapter(build_algorithm_config(config, phase), spaces, normalizer, networks)
    module = PolicyModule(algorithm_class.build_inference_actor(direct_adapter), normalizer, explore)
    module.prepare((1, spaces.observation_size))
    return ActorPolicy(module, spaces)
