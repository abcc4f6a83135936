"""Compares each format reader with independently computed rows, for synthetic and third-party files."""

import json

import h5py
import layouts
import minari
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from layouts import (
    ALL_LAYOUTS,
    BASIC_COLUMNS,
    compute_expected_rows,
    flatten_rows,
    make_random_episodes,
    select_columns,
)
from tensordict import TensorDict
from toys import write_hdf5

from torchrl_suf import finetune, imitate, inspect, load_dataset
from torchrl_suf.errors import InputError


@pytest.mark.parametrize("write", ALL_LAYOUTS)
def test_reader_preserves_episode_boundaries_and_truncations(write, tmp_path, monkeypatch):
    for seed in range(6):
        if seed == 3:  # the remaining seeds use small chunks and memory-mapped arrays
            monkeypatch.setattr("torchrl_suf.data.memory.CHUNK_BYTES", 40)
            monkeypatch.setattr("torchrl_suf.data.memory.MAX_BYTES_IN_MEMORY", 16)
        episodes = make_random_episodes(seed)
        (directory := tmp_path / str(seed)).mkdir()
        expected = compute_expected_rows(episodes, write in layouts.WITH_LAST_OBSERVATION)
        np.testing.assert_array_equal(flatten_rows(load_dataset(write(directory, episodes))), expected)


@pytest.mark.parametrize(
    "write",
    [
        write
        for write in ALL_LAYOUTS
        if write
        not in (
            layouts.write_csv_log,
            layouts.build_tensordict,
            layouts.build_arrays_with_lengths,
            layouts.build_arrays_with_steps,
        )
    ],
)
def test_reader_rejects_truncated_file(write, tmp_path):
    source = write(tmp_path, make_random_episodes(0))
    largest = max((path for path in tmp_path.rglob("*.*") if path.suffix != ".json"), key=lambda p: p.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-200])
    with pytest.raises(InputError, match="cannot be read"):
        load_dataset(source)


def test_concatenation_preserves_source_boundaries(tmp_path):
    first, second = make_random_episodes(0), make_random_episodes(1)
    unfinished = {
        name: values[:2]
        for name, values in select_columns(
            [max(first, key=lambda e: len(e.actions))], *BASIC_COLUMNS, "episode"
        ).items()
    }
    data = load_dataset([layouts.write_d4rl(tmp_path, first), unfinished, layouts.write_csv_log(tmp_path, second)])
    unfinished_row = [
        *unfinished["observations"][0],
        *unfinished["actions"][0],
        *unfinished["observations"][1],
        unfinished["rewards"][0],
        1,
        0,
        1,
    ]
    np.testing.assert_array_equal(
        flatten_rows(data), [*compute_expected_rows(first, True), unfinished_row, *compute_expected_rows(second, False)]
    )
    with pytest.raises(
        InputError, match=r"<arrays>: the actions have shape \(1,\), where those of .*d\.csv have \(2,\)"
    ):
        load_dataset([tmp_path / "d.csv", unfinished | {"actions": np.ones((2, 1))}])


def test_load_dataset_is_idempotent(tmp_path):
    data = load_dataset(layouts.write_robomimic(tmp_path, make_random_episodes(0)))
    assert (load_dataset(data) == data).all()


def test_collector_batch_is_split_between_environments():
    steps = torch.arange(6.0).reshape(2, 3, 1)
    next_step = {"observation": steps + 1, "reward": steps, "done": steps == 0, "terminated": steps == 0}
    data = load_dataset(TensorDict({"observation": steps, "action": steps, "next": next_step}, [2, 3]))
    assert data["next", "done"].flatten().tolist() == [True, False, True, False, False, True]
    assert data["next", "terminated"].flatten().tolist() == [True] + [False] * 5


def test_unflagged_data_needs_next_observations_for_boundaries():
    episodes = make_random_episodes(0)
    data = load_dataset(select_columns(episodes, *BASIC_COLUMNS, "next_observations"))
    assert data["next", "truncated"].flatten().tolist() == layouts.flatten_episodes(episodes)["ends"].tolist()
    with pytest.raises(InputError, match="no column marks the episode boundaries"):
        load_dataset(select_columns(episodes, *BASIC_COLUMNS))


def test_single_episode_at_env_time_limit_is_truncated():
    zeros = np.zeros((13, 2))
    log = {"obs": zeros, "action": zeros, "done": np.isin(np.arange(13), [2, 12])}
    assert [inspect(log, env=env)["truncated"] for env in (None, "Target-v0")] == [0, 1]


def test_intermediate_success_does_not_split_an_episode(tmp_path):
    path = layouts.write_robomimic(tmp_path, [e for e in make_random_episodes(0) if not e.terminates][:2])
    with h5py.File(path, "a") as file:
        file["data/demo_0/dones"][4] = 1
    data = load_dataset(path, {"observation": ["object", "obj*"]})
    assert data["observation"].shape == (12, 6)
    assert [data["next", key].nonzero()[:, 0].tolist() for key in ("done", "terminated")] == [[5, 11], [4, 5]]


def test_data_without_rewards_is_valid_only_for_imitate(quick):
    episodes = make_random_episodes(0)
    log = select_columns(episodes, "actions", "episode") | {"obs": layouts.flatten_episodes(episodes)["actions"]}
    assert set(load_dataset(log)["next"].keys()) == {"observation", "done", "terminated", "truncated"}
    with pytest.raises(InputError, match="finetune needs rewards, and <arrays> has none"):
        finetune(**quick | {"dataset": [quick["dataset"], log]})
    assert imitate(log, out=quick["out"], steps=2, compile=False, progress=False).summary["imitation_updates"] == 2


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda file: file["traj_10/obs"].__setitem__((1, 0), np.nan),
            "episode traj_10's next observations contain NaN",
        ),
        (
            lambda file: (file.pop("traj_3/rewards"), file.update({"traj_3/rewards": np.ones(9)})),
            "traj_3 has 9 rewards",
        ),
        (lambda file: file.pop("traj_2/obs"), "traj_2 has no observations"),
    ],
)
def test_error_names_the_invalid_episode(corrupt, message, tmp_path):
    episodes = [e for seed in range(9) for e in make_random_episodes(seed) if len(e.actions) == 1]
    with h5py.File(path := layouts.write_maniskill(tmp_path, episodes), "a") as file:
        corrupt(file)
    with pytest.raises(InputError, match=message):
        load_dataset(path)


def test_reader_rejects_ragged_rows_without_unpickling(tmp_path):
    log = {"obs": [[1.0, 2.0], [1.0, 2.0], [1.0]], "action": np.zeros(3), "episode": [0, 0, 0]}
    with pytest.raises(InputError, match="row 2 of obs"):
        load_dataset(log)
    pq.write_table(layouts.pa.table(log), tmp_path / "d.parquet")
    with pytest.raises(InputError, match=r"row 2 of d\.parquet has 1 elements in column obs"):
        load_dataset(tmp_path / "d.parquet")
    np.savez(tmp_path / "d.npz", **log | {"obs": np.array(log["obs"], object)})
    with pytest.raises(InputError, match="pickled"):
        load_dataset(tmp_path / "d.npz")


def test_lerobot_reader_rejects_missing_file(tmp_path):
    (layouts.write_lerobot(tmp_path, make_random_episodes(0)) / "data/chunk-000/file-003.parquet").unlink()
    with pytest.raises(InputError, match=r"frames that meta/info\.json counts"):
        load_dataset(tmp_path)


def test_d3rlpy_reader_rejects_discrete_actions(tmp_path):
    path = write_hdf5(
        tmp_path / "d.h5", **select_columns(make_random_episodes(0), *BASIC_COLUMNS, "terminals"), discrete_action=True
    )
    with pytest.raises(InputError, match="discrete"):
        load_dataset(path)


# Third-party datasets


def assert_loads_as(source, episodes, has_last_observation):
    episodes = [
        layouts.Episode(states, actions, np.ravel(rewards), ends) for states, actions, rewards, ends in episodes
    ]
    np.testing.assert_array_equal(
        flatten_rows(load_dataset(source)), compute_expected_rows(episodes, has_last_observation)
    )
    report = inspect(source)
    returns = [e.rewards[: None if has_last_observation or e.terminates else -1].sum() for e in episodes]
    assert report["mean_return"] == pytest.approx(np.mean(returns), rel=1e-5)
    assert (report["episodes"], report["terminated"]) == (len(episodes), sum(e.terminates for e in episodes))


def split_episodes(arrays, lengths, terminates):
    for stop, length, ends in zip(np.cumsum(lengths), lengths, terminates, strict=True):
        rows = slice(stop - length, stop)
        last = arrays.get("next_observations", arrays["observations"])[stop - 1 : stop]
        yield (
            np.concatenate([arrays["observations"][rows], last]),
            arrays["actions"][rows],
            arrays["rewards"][rows],
            ends,
        )


def test_real_minari_dataset_loads(shared):
    directory = shared / "data/formats/minari/D4RL/door/human-v2"
    assert_loads_as(
        directory,
        [(e.observations, e.actions, e.rewards, False) for e in minari.MinariDataset(directory / "data")],
        True,
    )


@pytest.mark.parametrize("name", ["maze2d-umaze-v1", "maze2d-umaze-v1-sparse", "FetchPush-v2"])
def test_real_d4rl_dataset_loads(shared, name):
    with h5py.File(path := shared / f"data/formats/d4rl/{name}.hdf5") as file:
        arrays = {key: file[key][()] for key in file if key != "infos"}
    last_rows = np.union1d(np.flatnonzero(arrays["terminals"]), len(arrays["terminals"]) - 1)
    terminates = arrays["terminals"][last_rows] & (name != "FetchPush-v2")  # FetchPush only truncates
    assert_loads_as(
        path, split_episodes(arrays, np.diff(last_rows, prepend=-1), terminates), "next_observations" in arrays
    )


def test_real_d3rlpy_dataset_loads(shared):
    with h5py.File(path := shared / "data/formats/d3rlpy/pendulum_v1.1.0.h5") as file:
        assert_loads_as(
            path, split_episodes({key: file[key][()] for key in BASIC_COLUMNS}, [199] * 500, [False] * 500), False
        )


def test_real_maniskill_dataset_loads(shared):
    with h5py.File(path := shared / "data/formats/maniskill/PickCube-v1/trajectory.h5") as file:
        assert_loads_as(path, [(t["obs"][()], t["actions"][()], t["rewards"][()], False) for t in file.values()], True)
    assert inspect(path)["recorded_env"] == "PickCube-v1"


def test_real_imitation_dataset_loads(shared):
    file = np.load(path := shared / "data/formats/imitation/pendulum_final.npz")
    parts = (np.split(file[key], 56) for key in ("obs", "acts", "rews"))
    assert_loads_as(path, zip(*parts, [False] * 56, strict=True), True)


def test_real_lerobot_dataset_loads(shared):
    directory, episodes = shared / "data/formats/lerobot/robot_sim.PickNPlace", []
    for line in (directory / "meta/episodes.jsonl").read_text().splitlines():
        table = pq.read_table(
            directory / f"data/chunk-000/episode_{json.loads(line)['episode_index']:06d}.parquet"
        ).to_pydict()
        states = table["observation.state"]
        episodes.append(
            (np.array([*states, states[-1]]), np.array(table["action"]), table["next.reward"], table["next.done"][-1])
        )
    assert_loads_as(directory, episodes, False)


@pytest.mark.parametrize(
    "name", ["adroit_door_human", *(f"{task}_berkeley_expert" for task in ("ant", "halfcheetah", "hopper", "walker2d"))]
)
def test_real_demonstrations_load(shared, name):
    arrays = dict(np.load(path := shared / f"data/demos/{name}.npz"))
    lengths = arrays["episode_lengths"]
    assert_loads_as(path, split_episodes(arrays, lengths, [False] * len(lengths)), "next_observations" in arrays)
