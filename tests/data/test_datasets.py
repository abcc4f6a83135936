import json

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from toys import collect_rollout, write_hdf5

from torchrl_suf import collect, finetune, load_dataset
from torchrl_suf.errors import InputError

DOOR_DATASET = "data/formats/minari/D4RL/door/human-v2"


def get_flags(transitions, key):
    return transitions["next", key].squeeze(1).tolist()


def test_d4rl_reader_preserves_values(tmp_path):
    columns = collect_rollout(steps=45, ends_at_random=True)
    data = load_dataset(write_hdf5(tmp_path / "data.h5", **columns))
    for key, name in {
        "observation": "observations",
        "action": "actions",
        ("next", "observation"): "next_observations",
    }.items():
        np.testing.assert_array_equal(data[key], columns[name].astype(np.float32))
    np.testing.assert_array_equal(data["next", "reward"][:, 0], columns["rewards"].astype(np.float32))
    assert get_flags(data, "terminated") == columns["terminals"].tolist()
    assert get_flags(data, "done") == [*(columns["terminals"] | columns["timeouts"])[:-1], True]


@pytest.mark.parametrize("seed", range(20))
def test_derived_next_observations_stay_within_episodes(tmp_path, seed):
    generator, rows, expected = np.random.default_rng(seed), [], []
    for episode in range(6):
        length, terminates = generator.integers(1, 4) + (episode == 0), generator.random() < 0.5
        steps = [100.0 * episode + step for step in range(length)]
        rows += [(value, value == steps[-1] and terminates, value == steps[-1] and not terminates) for value in steps]
        kept_steps = steps if terminates else steps[:-1]
        expected += [
            (value, min(value + 1, steps[-1]), value == kept_steps[-1], value == kept_steps[-1] and terminates)
            for value in kept_steps
        ]
    value, terminals, timeouts = map(np.array, zip(*rows, strict=True))
    path = write_hdf5(
        tmp_path / "data.h5", observations=value, actions=value, rewards=value, terminals=terminals, timeouts=timeouts
    )
    data = load_dataset(path)
    actual = (
        data["observation"].tolist(),
        data["next", "observation"].tolist(),
        get_flags(data, "done"),
        get_flags(data, "terminated"),
    )
    assert list(zip(*actual, strict=True)) == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda columns: columns["observations"].__setitem__((7, 1), np.nan), "observations contain NaN .* row 7"),
        (lambda columns: columns["rewards"].__setitem__(3, np.inf), "rewards contain NaN or infinity, first at row 3"),
        (lambda columns: columns.update(actions=np.ones(20, dtype=int)), "discrete"),
        (lambda columns: columns.update(observations=columns["observations"][1:]), "19 observations for 20 actions"),
        (lambda columns: columns.update(terminals=np.full(20, np.nan)), "true or false"),
        (lambda columns: columns.update(observations=[b"text"] * 20), "not an array of numbers"),
        (lambda columns: columns.pop("actions"), "found no actions among next_observations, observations"),
        (lambda columns: columns.update({name: values[:0] for name, values in columns.items()}), "no transitions"),
    ],
)
def test_error_names_the_invalid_column(tmp_path, corrupt, message):
    columns = collect_rollout(steps=20)
    corrupt(columns)
    with pytest.raises(InputError, match=message):
        load_dataset(write_hdf5(tmp_path / "data.h5", **columns))


def test_error_names_the_unreadable_source(tmp_path, target_data, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    (tmp_path / "truncated.h5").write_bytes(target_data.read_bytes()[:3000])
    (tmp_path / "buffer.pkl").write_bytes(b"cos\nabort\n(tR.")
    (tmp_path / "notes.txt").write_text("hello")
    for source, message in {
        tmp_path / "truncated.h5": "truncated.h5 cannot be read",
        tmp_path / "notes.txt": "notes.txt: found no observations among hello",
        tmp_path / "buffer.pkl": "unsupported format: expected HDF5",
        tmp_path: "not the directory of a Minari",
        tmp_path / "absent.h5": "does not exist",
        "mujoco/hopper/medium-v0": "minari download mujoco/hopper/medium-v0",
    }.items():
        with pytest.raises(InputError, match=message):
            load_dataset(source)


@pytest.fixture
def collected(tmp_path):
    kwargs = {"as_dict": True, "ends_at_random": True, "low": [0, -3], "high": [1, 5]}
    return collect("random", env="Target-v0", env_kwargs=kwargs, episodes=20, out=tmp_path / "random-v0")


def test_collected_episodes_replay_in_the_recovered_minari_env(collected):
    dataset = minari.MinariDataset(collected / "data")
    env = dataset.recover_environment()
    assert dataset.total_episodes == 20
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(20)), strict=True):
        assert env.reset(seed=int(metadata["seed"]))[0]["y"] == episode.observations["y"][0]
        for step, action in enumerate(episode.actions):
            observation, *outcome, _ = env.step(action)
            assert observation["inner"]["x"] == episode.observations["inner"]["x"][step + 1]
            assert outcome == [episode.rewards[step], episode.terminations[step], episode.truncations[step]]


def test_minari_dataset_loads_by_id_and_by_path(collected, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(collected.parent))
    episodes = list(minari.load_dataset("random-v0"))
    for source in ("random-v0", collected, collected / "data", collected / "data" / "main_data.hdf5"):
        data = load_dataset(source)
        next_observations = np.concatenate([episode.observations["inner"]["x"][1:] for episode in episodes])
        np.testing.assert_array_equal(data["next", "observation", "inner", "x"], next_observations.astype(np.float32))
        np.testing.assert_array_equal(data["action"], np.concatenate([episode.actions for episode in episodes]))
        assert get_flags(data, "terminated") == [flag for episode in episodes for flag in episode.terminations]
        assert sum(get_flags(data, "done")) == 20


def test_collect_rounds_steps_up_to_complete_episodes(tmp_path):
    assert len(load_dataset(collect("random", env="Target-v0", steps=1, out=tmp_path / "one"))) == 10
    assert len(load_dataset(collect("random", env="Target-v0", steps=205, out=tmp_path / "many"))) == 210


def test_error_names_the_episode_without_a_final_observation(tmp_path):
    directory = collect("random", env="Target-v0", episodes=3, out=tmp_path / "data")
    with h5py.File(directory / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/observations"] = file.pop("episode_1/observations")[:10]
    with pytest.raises(InputError, match="episode 1 has 10 observations, but its 10 actions need 11"):
        load_dataset(directory)


def test_minari_entry_point_is_never_called(collected, quick, monkeypatch):
    calls = []
    monkeypatch.setattr("toys.spy", lambda **kwargs: calls.append(kwargs) or gym.make("Target-v0"), raising=False)
    path = collected / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "toys:spy"})
    path.write_text(json.dumps(metadata))
    assert finetune(**quick | {"dataset": collected, "env": None}).summary["env_steps"] == 12
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="does not specify the action_space"):
        load_dataset(collected)
    assert calls == []


def test_real_door_dataset_loads_and_finetunes(shared, quick):
    data = load_dataset(shared / DOOR_DATASET)
    assert (len(data), sum(get_flags(data, "done")), sum(get_flags(data, "terminated"))) == (6729, 25, 0)
    assert data["next", "reward"].double().sum().item() / 25 == pytest.approx(802.8, abs=0.05)
    run = finetune(**quick | {"dataset": shared / DOOR_DATASET, "env": None, "eval_episodes": 1})
    assert run.read_config().settings.env == "AdroitHandDoor-v1"
    assert (run.summary["critic_updates"], run.summary["initial_success"]) == (24, 0)


def test_simulator_version_mismatch_logs_a_warning(collected, caplog):
    load_dataset(collected)
    assert not caplog.records
    path = collected / "data" / "metadata.json"
    path.write_text(path.read_text().replace(f"gymnasium=={gym.__version__}", "gymnasium==0.29.1"))
    load_dataset(collected)
    assert caplog.messages == [f"the dataset was recorded with gymnasium==0.29.1, but {gym.__version__} is installed"]
