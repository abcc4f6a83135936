"""The `inspect` command."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_suf.analysis.plots import draw_dataset_figure
from torchrl_suf.commands.inputs import RuntimeObjects, flatten_dataset
from torchrl_suf.config.settings import InspectSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.arrays import Batch, to_numpy
from torchrl_suf.core.spaces import Spaces, get_single_spaces
from torchrl_suf.data.loading import Datasets, DatasetSource
from torchrl_suf.data.provenance import find_physical_envs
from torchrl_suf.data.transitions import SUCCESS
from torchrl_suf.errors import InputError
from torchrl_suf.simulation.batched_env import BatchedEnv
from torchrl_suf.simulation.env_factory import EnvConfig, resolve_env_config

RESET_COUNT = 8
MAX_REPLAYED_STEPS = 5
MAX_REPORTED_DIMENSIONS = 3  # per check
TOLERANCE = 1e-4


def inspect(dataset: DatasetSource | Sequence[DatasetSource], **keywords: object) -> dict[str, Any]:
    """Summarize the transitions of a dataset, and optionally check them against an environment.

    Args:
        dataset: One or more sources, as for `load_dataset`.
        **keywords: The fields of `InspectSettings`.

    Returns:
        Episode counts, return and length statistics, shapes and value ranges. With `env`, also `problems`, which
        describes each mismatch with the environment, and `agrees`, which is true if there is none.

    Raises:
        InputError: The dataset cannot be read, or a setting is invalid.
    """
    objects = RuntimeObjects.extract_from(keywords, dataset)
    settings = create_settings(InspectSettings, dataset=keywords.pop("dataset", ()), **keywords)
    if settings.plot is not None and settings.plot.exists():
        raise InputError(f"{settings.plot} already exists and is never overwritten: choose another --plot")
    if settings.env is None and settings.env_kwargs:
        raise InputError("--env-kwargs needs an environment to compare the dataset with: give one with --env")
    with closing(Datasets(objects.sources, settings.columns)) as datasets, objects.resources:
        settings = replace(settings, physical=settings.physical or bool(find_physical_envs(objects.sources)))
        env_config = None if settings.env is None else resolve_env_config(settings, datasets.env, objects.env)
        env_config = env_config and objects.resources.enter_context(env_config.keep_open())
        loaded = datasets.read(env_config.read_metadata().time_limit if env_config else None)
        spaces = Spaces.from_transitions(loaded.transitions, None, None)
        transitions = flatten_dataset(spaces, loaded.transitions)
        problems = env_config and list(_find_problems(loaded.transitions, transitions, env_config, datasets.first_seed))

    end_indices = np.flatnonzero(transitions["next", "done"])
    lengths, terminated = np.diff(end_indices, prepend=-1), transitions["next", "terminated"].numpy()[end_indices, 0]
    start_indices, returns = end_indices - lengths + 1, np.full(len(lengths), np.nan)
    if loaded.source_without_rewards is None:
        returns = np.add.reduceat(transitions["next", "reward"].numpy()[:, 0], start_indices, dtype=float)
    ranges = {name: _compute_min_mean_max(transitions[name]) for name in ("observation", "action")}
    summary: dict[str, object] = {
        "transitions": len(transitions),
        "rows": len(transitions) + loaded.incomplete_row_count,
        "episodes": len(lengths),
        "terminated": int(terminated.sum()),
        "truncated": int((~terminated).sum()),
    }
    if SUCCESS in transitions.keys(True):
        summary["successes"] = int(np.logical_or.reduceat(transitions[SUCCESS].numpy()[:, 0], start_indices).sum())
    for name, values in {"return": returns, "length": lengths}.items():
        for statistic in ("mean", "min", "max"):
            summary[f"{statistic}_{name}"] = None if np.isnan(values[0]) else getattr(values, statistic)().item()
    summary |= {"observation_shape": spaces.observation_shapes, "action_shape": spaces.action_shape}
    for name, (minimum, _, maximum) in ranges.items():
        summary |= {f"{name}_min": minimum.tolist(), f"{name}_max": maximum.tolist()}
    summary["recorded_env"] = datasets.env and datasets.env.id
    if problems is not None:
        summary |= {"agrees": not problems, "problems": problems}
    if settings.plot is not None:
        title = ", ".join(name.rpartition("/")[2] for name in datasets.names)
        settings.plot.write_bytes(draw_dataset_figure(title, returns, lengths, terminated, ranges))
        summary["plot"] = str(settings.plot)
    return summary


def _compute_min_mean_max(column: Tensor) -> np.ndarray:
    return np.stack([column.amin(0), column.mean(0), column.amax(0)])


def _find_problems(
    nested_transitions: TensorDictBase, transitions: TensorDictBase, env_config: EnvConfig, seed: int | None
) -> Iterator[str]:
    spaces, _, time_limit = env_config.read_metadata()
    try:
        spaces.require_matching_shapes(nested_transitions)
    except InputError as error:
        yield str(error)
        return
    with env_config.open() as env:
        space = get_single_spaces(env)[0]
    bounds = {
        "observation": (spaces.flatten(_get_bound(space, "low")), spaces.flatten(_get_bound(space, "high"))),
        "action": (np.array(spaces.action_low), np.array(spaces.action_high)),
    }
    for name, (low, high) in bounds.items():
        minimum, _, maximum = _compute_min_mean_max(transitions[name])
        for i in np.flatnonzero((minimum < low - TOLERANCE) | (maximum > high + TOLERANCE))[:MAX_REPORTED_DIMENSIONS]:
            data_range = f"{name} {i} ranges from {minimum[i]:.4g} to {maximum[i]:.4g}"
            yield f"{data_range}, outside its bounds {low[i]:.4g} and {high[i]:.4g}"
    max_length = np.diff(np.flatnonzero(transitions["next", "done"]), prepend=-1).max()
    if time_limit is not None and max_length > time_limit:
        yield f"an episode has {max_length} steps, past the time limit of {time_limit}"
    if not env_config.physical:
        with closing(BatchedEnv.create(env_config, 1)) as batched_env:
            yield from _check_initial_states(transitions, batched_env, spaces)
            if seed is not None and ("next", "reward") in transitions.keys(True):
                yield from _check_rewards(transitions, batched_env, spaces, seed)


def _get_bound(space: gym.Space, side: Literal["low", "high"]) -> Batch:
    if isinstance(space, gym.spaces.Dict):
        return {key: _get_bound(subspace, side) for key, subspace in space.items()}
    bound = getattr(space, side)
    return bound.clip(-1e38, 1e38) if bound.dtype.kind == "f" else bound


def _reset_env(env: BatchedEnv, spaces: Spaces, seed: int) -> np.ndarray:
    return to_numpy(spaces.flatten(env.reset(np.arange(1), [seed]))[0])


def _check_initial_states(transitions: TensorDictBase, env: BatchedEnv, spaces: Spaces) -> Iterator[str]:
    """Detect wrong units or column order, which put most initial observations far outside the range of the data."""
    initial = np.stack([_reset_env(env, spaces, seed) for seed in range(RESET_COUNT)])
    minimum, _, maximum = _compute_min_mean_max(transitions["observation"])
    margin = (maximum - minimum) / 2 + TOLERANCE
    is_outside = (initial < minimum - margin) | (initial > maximum + margin)
    for i in np.flatnonzero(is_outside.mean(0) > 0.5)[:MAX_REPORTED_DIMENSIONS]:
        env_range = f"observation {i} starts from {initial[:, i].min():.4g} to {initial[:, i].max():.4g}"
        yield f"{env_range} in the environment, but ranges from {minimum[i]:.4g} to {maximum[i]:.4g} in the data"


def _check_rewards(transitions: TensorDictBase, env: BatchedEnv, spaces: Spaces, seed: int) -> Iterator[str]:
    """Replay the first steps, because the reward function of an id can change between package versions."""
    if not np.allclose(_reset_env(env, spaces, seed), transitions["observation"][0], atol=TOLERANCE):
        return  # the seed does not reproduce the initial state, so the rewards are not comparable
    for step, transition in enumerate(transitions[:MAX_REPLAYED_STEPS].unbind(0)):
        action = transition["action"].numpy().clip(spaces.action_low, spaces.action_high)
        result = env.step(np.arange(1), spaces.unflatten_action(action[None]))
        reward, expected = result.rewards[0], transition["next", "reward"].item()
        if not np.isclose(reward, expected, rtol=0.05, atol=TOLERANCE):
            yield f"replayed from its seed, step {step} has the reward {reward:.4g}, but the data has {expected:.4g}"
            return
        if transition["next", "done"] or result.terminated[0] or result.truncated[0]:
            return
