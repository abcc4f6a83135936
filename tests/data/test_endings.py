"""Episode boundaries, final rewards and success flags."""

import json

import h5py
import layouts
import numpy as np
import pytest
import torch
from layouts import BASIC_COLUMNS, Episode, compute_expected_rows, flatten_rows, make_random_episodes, select_columns
from logs import find_rows, write_csv
from minari.dataset.minari_storage import MinariStorage
from tensordict import TensorDict

from torchrl_suf import inspect, load_dataset
from torchrl_suf.collectors.demonstrations import truncate_at_success
from torchrl_suf.data.formats.in_memory import write_transitions
from torchrl_suf.data.loading import Datasets
from torchrl_suf.data.transitions import compute_checksum
from torchrl_suf.errors import InputError


def make_episodes(rewards, terminates):
    generator = np.random.default_rng(0)
    return [
        Episode(
            *(np.float32(generator.normal(size=s)) for s in ((len(r) + 1, 3), (len(r), 2))), np.float32(r), terminates
        )
        for r in rewards
    ]


def build_unflagged_arrays(directory, episodes):
    return select_columns(episodes, *BASIC_COLUMNS, "episode")


@pytest.mark.parametrize("write", [*layouts.ALL_LAYOUTS, build_unflagged_arrays])
def test_final_reward_is_kept(write, tmp_path):
    generator = np.random.default_rng(0)
    cases = [(0, 0, 1, True), (0, 0, -1, False), (-1, 0, 0, True), (1, 0.1, -100, True), (1e-6, 1e-7, 1e-4, False)]
    for index, (step_reward, noise, final_reward, terminates) in enumerate(cases):
        rewards = [[*step_reward + noise * generator.normal(size=n), final_reward] for n in (7, 4, 7, 5)]
        (directory := tmp_path / str(index)).mkdir()
        source = write(directory, make_episodes(rewards, terminates))
        data = load_dataset(source)
        np.testing.assert_array_equal(data["next", "reward"][:, 0], np.float32(np.concatenate(rewards)))
        assert find_rows(data, "done") == [7, 12, 20, 26]
        assert not terminates or find_rows(data, "terminated") == [7, 12, 20, 26]
    assert inspect(source)["mean_return"] == pytest.approx(np.mean(list(map(sum, rewards))))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("bonus", "row_count"), [(0, 20 * 29), (7, 20 * 30), (-7, 20 * 30)])
def test_bonus_is_distinguished_from_reward_noise_at_any_scale(seed, bonus, row_count):
    rewards = np.random.default_rng(seed).normal(size=(20, 30))
    rewards[:, -1] += bonus
    for unit in (1e-6, 1e3):
        assert (
            len(load_dataset(select_columns(make_episodes(unit * rewards, False), *BASIC_COLUMNS, "episode")))
            == row_count
        )


def test_bonus_at_explicit_time_limit_does_not_terminate():
    episodes = make_episodes([[0, 0, 0, 5], [0] * 9 + [5]], False)
    data = load_dataset(select_columns(episodes, *BASIC_COLUMNS, "terminals", "timeouts"))
    assert (find_rows(data, "reward"), find_rows(data, "terminated")) == ([3, 13], [])
    data = Datasets([select_columns(episodes, *BASIC_COLUMNS, "episode")], {}).read(time_limit=10).transitions
    assert (find_rows(data, "reward"), find_rows(data, "terminated")) == ([3, 13], [3])


@pytest.mark.parametrize("flag", ["done", "terminated", "truncated"])
def test_trailing_flags_do_not_split_an_episode(flag):
    values = np.arange(9.0)
    log = {"obs": values, "next_obs": values + 1, "action": values, "episode": [0] * 4 + [1] * 5}
    assert find_rows(load_dataset(log | {flag: [0, 0, 1, 1, 0, 0, 1, 1, 1]}), "done") == [3, 8]
    assert find_rows(load_dataset(log | {flag: [0, 1, 0, 1, 0, 1, 1, 0, 0]}), "done") == [3, 8]


@pytest.mark.parametrize("extra", [{}, {"timeouts": np.zeros(80, bool)}])
def test_jump_in_next_observation_ends_an_episode(extra):
    episodes = [(19, False), (19, False), (7, True), (19, False), (11, True), (5, True)]
    observations = np.float32([[index, step] for index, (length, _) in enumerate(episodes) for step in range(length)])
    log = {
        "observations": {"x": observations},
        "next_observations": {"x": observations + np.array([0, 1])},
        "actions": observations,
        "terminals": [flag and step == length - 1 for length, flag in episodes for step in range(length)],
    }
    data = Datasets([log | extra], {}).read(time_limit=20).transitions
    assert (find_rows(data, "done"), find_rows(data, "terminated")) == ([18, 37, 44, 63, 74, 79], [44, 74, 79])


def test_jump_detection_distinguishes_noise_from_shuffling():
    generator, values = np.random.default_rng(0), np.arange(100.0)
    log = {"obs": values, "next_obs": values + generator.normal(1, 0.01, 100), "action": values}
    log["terminals"] = np.isin(values, [29, 99])
    assert find_rows(load_dataset(log), "done") == [29, 99]
    order = generator.permutation(100)
    data = Datasets([{name: column[order] for name, column in log.items()}], {}).read(time_limit=5).transitions
    assert (len(find_rows(data, "done")), len(find_rows(data, "terminated"))) == (100, 2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("clock", ["time_step [ms]", "timestamp", "datetime"])
@pytest.mark.parametrize("has_ids", [False, True])
def test_transitions_are_invariant_to_row_order_and_jitter(seed, clock, has_ids, tmp_path):
    generator = np.random.default_rng(seed)
    steps = np.delete(np.arange(60), 25)
    times = 100 * steps + generator.integers(-15, 16, len(steps))
    log = {clock: np.datetime64("2026-01-01", "ms") + times.astype("m8[ms]") if clock == "datetime" else times}
    log |= {"obs": 1.0 * steps, "action": 0.0 * steps} | ({"episode": steps // 40} if has_ids else {})
    expected = [[step, step + 1] for step in range(59) if step not in (24, 25, 39 if has_ids else None)]
    for order in (np.arange(59), np.arange(59)[::-1], np.roll(np.arange(59), 9), generator.permutation(59)):
        columns = {name: values[order] for name, values in log.items()}
        for source in (columns, write_csv(tmp_path / "log.csv", columns)):
            data = load_dataset(source)
            pairs = torch.stack([data["observation"].flatten(), data["next", "observation"].flatten()], 1)
            assert sorted(pairs.tolist()) == expected
            assert len(find_rows(data, "done")) == 2 + has_ids


def test_jittered_clock_that_restarts_is_not_sorted():
    steps = np.r_[0:10, 0:30]
    times = 0.1 * steps + np.random.default_rng(0).uniform(0, 0.01, 40)
    data = load_dataset({"time": times, "obs": np.arange(40.0), "action": times})
    assert data["observation"].tolist() == [*range(9), *range(10, 39)]


def test_unrelated_time_and_success_columns_are_ignored(tmp_path):
    log = {"episode": [0] * 3, "time": ["1.2.26"] * 3, "success": [0.3] * 3, "obs": [1.0, 2, 3], "action": [0.5] * 3}
    for source in (log, write_csv(tmp_path / "log.csv", log)):
        assert ("next", "success") not in load_dataset(source).keys(True)
        with pytest.raises(InputError, match="true or false"):
            load_dataset(source, {"success": "success"})
    assert "success" not in load_dataset(write_csv(tmp_path / "log.csv", log | {"success": [""] * 3}))["next"]


@pytest.mark.parametrize(
    "write",
    [layouts.write_maniskill, layouts.write_robomimic, layouts.write_minari_hdf5, layouts.write_d4rl, write_csv],
)
def test_explicit_success_flags_are_loaded(write, tmp_path):
    episodes = [e for seed in range(2) for e in make_random_episodes(seed) if not e.terminates][:3]
    success = np.zeros((3, 6), bool)
    success[1, 3:5] = success[2] = True  # success[2] is an episode-level label
    if write is write_csv:
        columns = select_columns(episodes, *BASIC_COLUMNS, "next_observations", "episode") | {
            "Info.Is_Success": success.ravel()
        }
        source = write_csv(tmp_path / "log.csv", columns)
    else:
        source = write(tmp_path, episodes)
        checksum = compute_checksum(load_dataset(source))
        with h5py.File(source / "data/main_data.hdf5" if source.is_dir() else source, "a") as file:
            if write is layouts.write_d4rl:
                file["infos/success"] = success.ravel()
            for index, flags in enumerate(success):
                if write is layouts.write_minari_hdf5:
                    file[f"episode_{index}/infos/success"] = np.append(False, flags)
                elif write is not layouts.write_d4rl:
                    file[f"{'traj' if write is layouts.write_maniskill else 'data/demo'}_{index}/success"] = flags
        assert write is layouts.write_robomimic or compute_checksum(load_dataset(source)) == checksum
    data = load_dataset(source)
    assert find_rows(data, "success") == [9, 10, 17]
    assert inspect(source)["successes"] == 2
    assert ("next", "success") not in load_dataset(source, {"success": []}).keys(True)
    write_transitions(tmp_path / "copy.hdf5", data)
    assert (load_dataset(tmp_path / "copy.hdf5") == data).all()
    assert find_rows(truncate_at_success(data), "success") == [9, 15]


def test_success_on_a_dropped_row_moves_to_the_previous_one():
    log = select_columns(make_episodes([[1, 1, 1]] * 2, False), *BASIC_COLUMNS, "terminals", "timeouts")
    assert find_rows(load_dataset(log | {"success": [0, 0, 1, 0, 0, 0]}), "success") == [1]
    assert find_rows(load_dataset(log | {"success": [0, 1]}), "success") == [3]


def test_success_is_read_from_maniskill_sidecar_and_minari_arrow(tmp_path):
    episodes = make_episodes([[1, 2, 3]] * 2, False)
    path = layouts.write_maniskill(tmp_path, episodes)
    outcomes = [{"episode_id": index, "success": index == 1} for index in range(2)]
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "PickCube-v1"}, "episodes": outcomes}))
    assert find_rows(load_dataset(path), "success") == [5]
    storage = MinariStorage.read(layouts.write_minari_arrow(tmp_path, episodes) / "data")
    states, actions, rewards, _ = episodes[0]
    flags = {"terminations": [False] * 3, "truncations": [False] * 3, "infos": {"success": [False, False, True, False]}}
    storage.update_episodes([layouts.EpisodeBuffer(observations=states, actions=actions, rewards=rewards, **flags)])
    assert find_rows(load_dataset(tmp_path), "success") == [7]


def test_imitation_infos_are_read_as_plain_json(tmp_path):
    marker = tmp_path / "called"
    call = {"py/reduce": [{"py/function": "os.mkdir"}, {"py/tuple": [str(marker)]}]}
    numpy_true = {"py/reduce": [{"py/function": "numpy.core.multiarray.scalar"}, {"py/tuple": [0, {"py/b64": "AQ=="}]}]}
    last_infos = [{"is_success": False, "TimeLimit.truncated": False}, {"is_success": numpy_true, "other": call}, {}]
    infos = [["{}", "{}", json.dumps(info)] for info in last_infos]
    data = load_dataset(layouts.write_imitation_directory(tmp_path, make_episodes([[1, 1, 1]] * 3, True), infos))
    assert (find_rows(data, "success"), find_rows(data, "terminated")) == ([5], [2, 5])
    assert not marker.exists()


def test_success_is_inferred_only_for_unlabeled_sources():
    labeled = select_columns(make_episodes([[0, 0, 1]], True), *BASIC_COLUMNS, "terminals") | {"success": [0, 0, 0]}
    unlabeled = select_columns(make_episodes([[0, 1], [0, 0, 0]], True), *BASIC_COLUMNS, terminated="terminals")
    assert find_rows(load_dataset([labeled, unlabeled]), "success") == [4]


@pytest.mark.parametrize(
    ("rewards", "terminated", "expected"),
    [
        ([[0, 0, 1], [0, 0, 0]], [1, 0], [2]),
        ([[-1, 0, 0], [-1, -1, -1]], [0, 0], [1]),
        ([[0, -1, 0], [0, 0, 0]], [0, 0], []),
        ([[0, 0, -1], [0, 0, 0]], [1, 0], []),
        ([[0, 0, 0], [0, 0, 0]], [0, 0], []),
        ([[0, 0, 1], [0, 0, -1], [0, 0, 0]], [1, 1, 0], [2]),
        ([[-1, -1], [-1, -1, -1]], [1, 0], [1]),
        ([[1, 1], [1, 1, 1]], [1, 0], []),
        ([[0.1, 0.2, 10], [0.3, 0.1, 0.2]], [0, 0], [2]),
        ([[0.1, 0.2, -10], [0.3, 0.1, 0.2]], [1, 1], [5]),
        ([[0.1, 0.4, 0.5], [0.3, 0.1, 0.2]], [1, 0], [2]),
    ],
)
def test_failure_is_not_inferred_to_be_a_success(rewards, terminated, expected):
    done = torch.tensor([step == len(episode) - 1 for episode in rewards for step in range(len(episode))])[:, None]
    next_step = {"reward": torch.tensor(np.concatenate(rewards))[:, None], "done": done}
    next_step["terminated"] = done.masked_scatter(done, torch.tensor(terminated).bool())
    rows = truncate_at_success(TensorDict(row=torch.arange(len(done)), next=next_step, batch_size=[len(done)]))
    assert rows["row"][rows["next", "success"].flatten()].tolist() == expected


def test_interleaved_arrays_are_regrouped():
    episodes = make_random_episodes(0)
    columns = select_columns(episodes, *BASIC_COLUMNS, "episode", "step", terminated="terminals")
    order = np.argsort(columns["step"], stable=True)
    data = load_dataset({name: values[order] for name, values in columns.items()})
    np.testing.assert_array_equal(flatten_rows(data), compute_expected_rows(episodes, False))
