"""Writes the same episodes in each dataset format, in the layout of that format's library or specification."""

import json
from typing import NamedTuple

import gymnasium as gym
import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from tensordict import TensorDict
from toys import write_hdf5

TIME_LIMIT = 6


class Episode(NamedTuple):
    states: np.ndarray  # one more than the actions
    actions: np.ndarray
    rewards: np.ndarray
    terminates: bool

    @property
    def is_last(self):
        return np.arange(len(self.actions)) == len(self.actions) - 1


def make_random_episodes(seed):
    """Returns 12 episodes, so that lexicographic and numeric order differ. At least two are truncated."""
    generator = np.random.default_rng(seed)
    lengths = generator.permutation([TIME_LIMIT, TIME_LIMIT, 1, 1, *generator.integers(1, TIME_LIMIT + 1, 8)])

    def sample(*shape):
        return generator.normal(size=shape).astype(np.float32)

    return [Episode(sample(n + 1, 3), sample(n, 2), sample(n), bool(n < TIME_LIMIT)) for n in lengths]


def compute_expected_rows(episodes, has_last_observation):
    rows = []
    for states, actions, rewards, terminates in episodes:
        steps = len(actions) - (not has_last_observation and not terminates)
        for t in range(steps):
            is_last = t == steps - 1
            next_step = states[t] if is_last and terminates and not has_last_observation else states[t + 1]
            flags = [is_last, is_last and terminates, is_last and not terminates]
            rows.append([*states[t], *actions[t], *next_step, rewards[t], *flags])
    return np.array(rows, np.float32)


def flatten_rows(data):
    next_step = [data["next", key] for key in ("observation", "reward", "done", "terminated", "truncated")]
    leaves = [
        next(iter(part.values())) if isinstance(part, TensorDict) else part
        for part in (data["observation"], data["action"], *next_step)
    ]
    return torch.cat([leaf.reshape(len(data), -1).float() for leaf in leaves], 1).numpy()


def flatten_episodes(episodes):
    def concatenate(part):
        return np.concatenate([part(episode) for episode in episodes])

    return {
        "observations": concatenate(lambda episode: episode.states[:-1]),
        "actions": concatenate(lambda episode: episode.actions),
        "rewards": concatenate(lambda episode: episode.rewards),
        "next_observations": concatenate(lambda episode: episode.states[1:]),
        "terminals": concatenate(lambda episode: episode.is_last & episode.terminates),
        "timeouts": concatenate(lambda episode: episode.is_last & (not episode.terminates)),
        "ends": concatenate(lambda episode: episode.is_last),
        "episode": np.repeat(np.arange(len(episodes)), [len(episode.actions) for episode in episodes]),
        "step": concatenate(lambda episode: np.arange(len(episode.actions))),
    }


def select_columns(episodes, *names, **renamed):
    columns = flatten_episodes(episodes)
    return {name: columns[source] for name, source in ({name: name for name in names} | renamed).items()}


BASIC_COLUMNS = ("observations", "actions", "rewards")


def write_d4rl(directory, episodes):
    return write_hdf5(
        directory / "d.hdf5", **select_columns(episodes, *BASIC_COLUMNS, "next_observations", "terminals", "timeouts")
    )


def write_d4rl_without_next(directory, episodes):
    return write_hdf5(directory / "d.hdf5", **select_columns(episodes, *BASIC_COLUMNS, "terminals", "timeouts"))


def write_d4rl_with_one_flag(directory, episodes):
    return write_hdf5(
        directory / "d.hdf5", **select_columns(episodes, *BASIC_COLUMNS, "next_observations", terminals="ends")
    )


def write_d4rl_with_terminals_at_timeouts(directory, episodes):
    return write_hdf5(directory / "d.hdf5", **select_columns(episodes, *BASIC_COLUMNS, "timeouts", terminals="ends"))


def write_d3rlpy_1(directory, episodes):
    columns = select_columns(episodes, *BASIC_COLUMNS, "terminals", episode_terminals="ends")
    return write_hdf5(
        directory / "d.h5", **{k: np.float32(v) for k, v in columns.items()}, discrete_action=False, version="1.0"
    )


def write_d3rlpy_2(directory, episodes):
    arrays = {"columns": [*BASIC_COLUMNS, "terminated"], "num_episodes": len(episodes), "version": "2.1"}
    for i, episode in enumerate(episodes):
        parts = (episode.states[:-1], episode.actions, episode.rewards[:, None], episode.terminates)
        arrays |= {f"{name}_{i}": part for name, part in zip(arrays["columns"], parts, strict=True)}
    return write_hdf5(directory / "d.h5", **arrays)


def write_maniskill(directory, episodes):
    arrays = {}
    for i, episode in enumerate(episodes):
        parts = {"obs": episode.states, "actions": episode.actions, "rewards": episode.rewards}
        parts |= {
            "terminated": episode.is_last & episode.terminates,
            "truncated": episode.is_last & (not episode.terminates),
        }
        arrays |= {f"traj_{i}/{name}": part for name, part in parts.items()}
    return write_hdf5(directory / "trajectory.h5", **arrays)


def write_robomimic(directory, episodes, with_next=True):
    with h5py.File(directory / "demo.hdf5", "w") as file:
        for i, episode in enumerate(episodes):
            demo = file.create_group(f"data/demo_{i}")
            demo.update(
                {
                    "actions": episode.actions,
                    "rewards": episode.rewards,
                    "dones": episode.is_last.astype(int),
                    "states": episode.states[:-1] * 2,
                }
            )
            for name, states in {
                "obs": episode.states[:-1],
                **({"next_obs": episode.states[1:]} if with_next else {}),
            }.items():
                demo.update(
                    {f"{name}/object": states, f"{name}/agentview_image": np.zeros((len(states), 2, 2, 3), np.uint8)}
                )
        file["mask/train"] = [b"demo_0"]
    return directory / "demo.hdf5"


def write_robomimic_without_next(directory, episodes):
    return write_robomimic(directory, episodes, with_next=False)


def write_minari_hdf5(directory, episodes, data_format="hdf5"):
    spaces = (gym.spaces.Box(-np.inf, np.inf, (size,)) for size in (3, 2))
    storage = MinariStorage.new(directory / "data", *spaces, data_format=data_format)
    for episode in episodes:
        ends = {
            "terminations": episode.is_last & episode.terminates,
            "truncations": episode.is_last & (not episode.terminates),
        }
        storage.update_episodes(
            [EpisodeBuffer(observations=episode.states, actions=episode.actions, rewards=episode.rewards, **ends)]
        )
    return directory


def write_minari_arrow(directory, episodes):
    return write_minari_hdf5(directory, episodes, "arrow")


def write_stable_baselines(directory, episodes):
    columns = select_columns(episodes, "actions", "rewards", obs="observations")
    np.savez(
        directory / "d.npz",
        **columns,
        episode_starts=flatten_episodes(episodes)["step"] == 0,
        episode_returns=np.zeros(len(episodes)),
    )
    return directory / "d.npz"


def write_imitation(directory, episodes):
    np.savez_compressed(
        directory / "d.npz",
        obs=np.asfortranarray(np.concatenate([episode.states for episode in episodes])),
        **select_columns(episodes, acts="actions", rews="rewards"),
        indices=np.cumsum([len(episode.actions) for episode in episodes[:-1]]),
        terminal=np.ones(len(episodes), bool),
        infos=np.array([{}] * 3),
    )
    return directory / "d.npz"


def write_imitation_directory(directory, episodes, infos=None, compression=None):
    """Writes two shards in the layout of `Dataset.save_to_disk`."""
    columns = {
        "obs": [episode.states.tolist() for episode in episodes],
        "acts": [episode.actions.tolist() for episode in episodes],
        "infos": infos or [["{}"] * len(episode.actions) for episode in episodes],
        "terminal": [True] * len(episodes),
        "rews": [episode.rewards.tolist() for episode in episodes],
    }
    table, names = pa.table(columns), [f"data-0000{index}-of-00002.arrow" for index in range(2)]
    options = pa.ipc.IpcWriteOptions(compression=compression)
    for name, shard in zip(names, (table[:1], table[1:]), strict=True):
        with (
            pa.OSFile(str(directory / name), "wb") as file,
            pa.ipc.new_stream(file, table.schema, options=options) as writer,
        ):
            writer.write_table(shard, max_chunksize=5)
    (directory / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    return directory


def write_lerobot(directory, episodes, episodes_per_file=1):
    names = {"observation.state": "observations", "action": "actions", "next.reward": "rewards", "next.done": "ends"}
    columns = select_columns(episodes, **names, episode_index="episode", frame_index="step")
    table = pa.table({name: values.tolist() for name, values in columns.items()})
    for part in ("meta", "data/chunk-000"):
        (directory / part).mkdir(parents=True)
    for file_index in range(len(episodes) // episodes_per_file):
        pq.write_table(
            table.filter(columns["episode_index"] // episodes_per_file == file_index),
            directory / f"data/chunk-000/file-{file_index:03d}.parquet",
        )
    features = {name: {} for name in (*columns, "observation.images.top")}
    (directory / "meta/info.json").write_text(json.dumps({"features": features, "total_frames": len(table)}))
    return directory


def write_lerobot_3(directory, episodes):
    return write_lerobot(directory, episodes, episodes_per_file=4)


def split_vectors(columns):
    """Splits each vector column into one scalar column per element."""
    return {
        name if values.ndim == 1 else f"{name}_{i}": part
        for name, values in columns.items()
        for i, part in enumerate(values.reshape(len(values), -1).T)
    }


def format_csv(episodes):
    names = {
        "obs": "observations",
        "action": "actions",
        "reward": "rewards",
        "terminated": "terminals",
        "truncated": "timeouts",
    }
    columns = split_vectors(select_columns(episodes, "episode", **names))
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def write_csv_log(directory, episodes):
    (directory / "d.csv").write_text(format_csv(episodes))
    return directory / "d.csv"


def write_xlsx(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_xlsx_log(directory, episodes):
    columns = split_vectors(select_columns(episodes, *BASIC_COLUMNS, "episode", "terminals", "timeouts"))
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return write_xlsx(directory / "d.xlsx", notes=[["Rig 7"]], log=[["Monday"], [], list(columns), [], *rows])


def write_interleaved_parquet(directory, episodes):
    columns = split_vectors(
        select_columns(
            episodes,
            "episode",
            "step",
            state="observations",
            action="actions",
            reward="rewards",
            next_state="next_observations",
            done="ends",
        )
    )
    pq.write_table(pa.table(columns).sort_by("step"), directory / "d.parquet", row_group_size=7)
    return directory / "d.parquet"


def build_arrays_with_lengths(directory, episodes):
    return select_columns(episodes, *BASIC_COLUMNS, terminated="terminals") | {
        "episode_lengths": [len(episode.actions) for episode in episodes],
        "notes": [object()],
    }


def build_arrays_with_steps(directory, episodes):
    return select_columns(episodes, *BASIC_COLUMNS, "step", terminated="terminals")


def build_tensordict(directory, episodes):
    next_step = select_columns(
        episodes, observation="next_observations", reward="rewards", done="ends", terminated="terminals"
    )
    rows = select_columns(episodes, observation="observations", action="actions")
    rows |= {"done": np.zeros_like(next_step["done"]), "next": {k: v.reshape(len(v), -1) for k, v in next_step.items()}}
    return TensorDict(rows, [len(next_step["done"])])


WITH_LAST_OBSERVATION = [
    write_d4rl,
    write_d4rl_with_one_flag,
    write_maniskill,
    write_robomimic,
    write_minari_hdf5,
    write_minari_arrow,
    write_imitation,
    write_imitation_directory,
    write_interleaved_parquet,
    build_tensordict,
]
WITHOUT_LAST_OBSERVATION = [
    write_d4rl_without_next,
    write_d4rl_with_terminals_at_timeouts,
    write_d3rlpy_1,
    write_d3rlpy_2,
    write_robomimic_without_next,
    write_stable_baselines,
    write_lerobot,
    write_lerobot_3,
    write_csv_log,
    write_xlsx_log,
    build_arrays_with_lengths,
    build_arrays_with_steps,
]
ALL_LAYOUTS = [*WITH_LAST_OBSERVATION, *WITHOUT_LAST_OBSERVATION]
