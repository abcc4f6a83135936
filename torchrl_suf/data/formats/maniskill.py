"""Reads ManiSkill trajectories: one HDF5 group `traj_N` per episode, and a JSON sidecar with the environment."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from torchrl_suf.data.episodic import SUCCESS_KEYS, EpisodeSelector
from torchrl_suf.data.formats.hdf5 import exclude_images, iterate_numbered_groups
from torchrl_suf.data.limits import read_metadata
from torchrl_suf.data.reader import DatasetReader, Steps, build_episode, split_observations
from torchrl_suf.data.recorded_env import RecordedEnv
from torchrl_suf.data.roles import ColumnSelection
from torchrl_suf.errors import InputError

TASK_KEYWORDS = ("obs_mode", "control_mode", "reward_mode", "robot_uids")  # the others are machine-specific


def read_maniskill(file: h5py.File, path: Path, selection: ColumnSelection) -> DatasetReader:
    groups = dict(iterate_numbered_groups(file, "traj"))
    lengths = [len(group["actions"]) for group in groups.values()]
    env, outcomes = _read_sidecar(path.with_suffix(".json"), max(lengths, default=0))
    example = next((exclude_images(group["obs"]) for group in groups.values() if "obs" in group), None)
    selector = EpisodeSelector(selection, example, ["action", "reward", "success"])

    def read_steps(time_limit: int | None) -> Iterator[Steps]:
        for (name, group), length in zip(groups.items(), lengths, strict=True):
            observations = exclude_images(group["obs"]) if "obs" in group else {}
            if isinstance(observations, dict) and not observations:
                raise InputError(f"{name} has no observations: add them with ManiSkill's replay_trajectory -o state")
            has_flags = "success" in selection.columns or any(key in group for key in SUCCESS_KEYS)
            data = (*split_observations(name, observations, length), selector.select_action(group))
            reward = selector.select_array("reward", group, "rewards")
            success = selector.select_success(group if has_flags else outcomes.get(name), length)
            terminated, truncated = group.get("terminated", False), group.get("truncated", False)
            yield build_episode(name, *data, reward, terminated, truncated, success)

    return replace(selector.build_reader(sum(lengths), read_steps), env=env)


def _read_sidecar(path: Path, max_length: int) -> tuple[RecordedEnv | None, dict[str, dict[str, np.ndarray]]]:
    """Returns the recorded environment and each episode's success flag."""
    if not path.is_file():
        return None, {}
    try:
        metadata = read_metadata(path)
        info, episodes = metadata["env_info"], metadata.get("episodes") or [{}]
        options = episodes[0] | info.get("env_kwargs", {})
        kwargs = {key: options[key] for key in TASK_KEYWORDS if options.get(key) is not None}
        env = RecordedEnv(info["env_id"], kwargs, info.get("max_episode_steps") or None, lambda: max_length)
        outcomes = {f"traj_{episode.get('episode_id')}": episode.get("success") for episode in episodes}
        return env, {name: {"success": np.asarray(flag)} for name, flag in outcomes.items() if flag is not None}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path.name} cannot be read: {type(error).__name__}: {error}") from error
