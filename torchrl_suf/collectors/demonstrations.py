"""Converts a dataset's episodes to the residual transitions that would reproduce their actions."""

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_suf.core.arrays import Batch, map_leaves, take, to_numpy
from torchrl_suf.data.success import infer_success
from torchrl_suf.policies.residual import ResidualController
from torchrl_suf.policies.residual_inputs import ResidualInputs

MAX_PARALLEL_EPISODES = 256  # the batch size of one call of the base


def convert_to_decisions(
    transitions: TensorDictBase, controller: ResidualController, inputs: ResidualInputs
) -> TensorDictBase:
    """Return `transitions` in the layout of `ResidualCollector`. A residual may lie outside [-1, 1]."""
    ends = transitions["next", "done"].flatten().nonzero().flatten().numpy() + 1
    starts = np.concatenate([[0], ends[:-1]])
    group_size, parts = controller.max_parallel_episodes or MAX_PARALLEL_EPISODES, []
    for i in range(0, len(ends), group_size):
        parts += _replay_episodes(transitions, starts[i : i + group_size], ends[i : i + group_size], controller, inputs)
    decisions = TensorDict.cat(parts)
    decisions = decisions[torch.as_tensor(decisions.pop("index")).argsort()]
    decisions["next"].update(transitions["next"].select("reward", "done", "terminated", "success", strict=False))
    return decisions


def label_success(decisions: TensorDictBase) -> TensorDictBase:
    """Add `("next", "success")` in place with `infer_success`, unless the dataset has it."""
    next_step = decisions["next"]
    if "success" not in next_step:
        rewards = next_step["reward"].numpy()[:, 0] if "reward" in next_step else None
        inferred = infer_success(rewards, next_step["done"].numpy()[:, 0], next_step["terminated"].numpy()[:, 0])
        next_step["success"] = torch.from_numpy(inferred)[:, None]
    return decisions


def truncate_at_success(decisions: TensorDictBase) -> TensorDictBase:
    """Terminate each episode at its first success, and drop its later steps."""
    done, success = decisions["next", "done"], label_success(decisions)["next", "success"]
    episode = (done.cumsum(0) - done.long()).flatten()
    prior_successes = (success.cumsum(0) - success.long()).flatten()
    terminated = decisions["next", "terminated"] | success
    decisions["next"].update({"done": done | success, "terminated": terminated})
    return decisions[prior_successes == prior_successes[torch.searchsorted(episode, episode)]]


def group_into_chunks(steps: TensorDictBase, length: int) -> TensorDictBase:
    """Merge each `length` steps of an episode into one transition. A shorter chunk repeats its last action."""
    step_indices, done = torch.arange(len(steps)), steps["next", "done"].flatten()
    ends = step_indices[done][done.cumsum(0) - done.long()]
    starts = step_indices[(step_indices - torch.searchsorted(ends, ends)) % length == 0]
    indices = starts[:, None] + torch.arange(length)
    is_valid, indices = indices <= ends[starts, None], indices.minimum(ends[starts, None])
    chunks = steps[starts].set("next", steps["next"][indices[:, -1]]).set("action", steps["action"][indices].flatten(1))
    if (rewards := steps.get(("next", "reward"), None)) is not None:
        chunks["next", "reward"] = (rewards[indices] * is_valid[..., None]).sum(1)
    return chunks


def _replay_episodes(
    data: TensorDictBase, starts: np.ndarray, ends: np.ndarray, controller: ResidualController, inputs: ResidualInputs
) -> list[TensorDict]:
    def observe(observations: Batch) -> TensorDict:
        controller.observe(env_indices, observations)
        return TensorDict(inputs.build_columns(observations, env_indices, controller), [len(env_indices)]).cpu()

    observations, next_observations = (_to_numpy(data[key]) for key in ("observation", ("next", "observation")))
    env_indices, indices, parts = np.arange(len(starts)), starts, []
    controller.resize(len(env_indices))
    controller.reset(env_indices)
    step = observe(take(observations, indices))
    while len(env_indices):
        executed = data["action"][indices].numpy()
        base_only = controller.apply(env_indices, np.zeros_like(executed))
        residual = controller.invert_executed_action(env_indices, base_only, executed).residual
        action = torch.as_tensor(to_numpy(residual)).float().flatten(1)
        next_step = observe(take(next_observations, indices))
        parts.append(step.update({"action": action, "next": next_step, "index": torch.as_tensor(indices)}))
        continues = indices + 1 < ends[env_indices]
        env_indices, indices, step = env_indices[continues], indices[continues] + 1, next_step[continues]
    return parts


def _to_numpy(observations: Tensor | TensorDictBase) -> Batch:
    return map_leaves(to_numpy, observations if isinstance(observations, Tensor) else observations.to_dict())
