"""`collect` writes a dataset that Minari opens, and saves every finished episode after a failure."""

import resource
from functools import partial

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from rigs import Rig

from torchrl_suf import collect, load_dataset
from torchrl_suf.data.formats.hdf5_appender import HDF5Appender
from torchrl_suf.errors import TrainingError


class FailingRig(Rig):
    def __init__(self, failure_step, fault="raises", **kwargs):
        super().__init__(**kwargs)
        self.failure_step, self.fault = failure_step, fault

    def step(self, action):
        observation, *rest = super().step(action)
        if self.events.count("s") != self.failure_step:
            return observation, *rest
        if self.fault == "raises":
            raise TimeoutError("serial port")
        return {"nan": observation * np.nan, "shape": np.zeros(3)}[self.fault], *rest


def test_minari_dataset_replays_exactly(tmp_path):
    directory = collect("random", env="Pendulum-v1", env_kwargs={"max_episode_steps": 7}, episodes=40, out=tmp_path)
    dataset = minari.MinariDataset(directory / "data")
    assert (dataset.total_episodes, dataset.total_steps) == (40, 280)
    env = dataset.recover_environment()
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(40)), strict=True):
        observations = [env.reset(seed=metadata["seed"])[0]] + [env.step(action)[0] for action in episode.actions]
        assert (episode.observations == observations).all()
        assert episode.truncations.tolist() == [False] * 6 + [True]


@pytest.mark.parametrize("fault", ["raises", "nan", "shape"])
@pytest.mark.parametrize("failure_step", [11, 20, 195])
def test_env_failure_saves_finished_episodes(fault, failure_step, tmp_path):
    expected_count = (failure_step - 1) // 10
    with pytest.raises(TrainingError, match=f"{expected_count} finished episodes are saved"):
        collect("random", env=partial(FailingRig, failure_step, fault), physical=True, out=tmp_path)
    assert len(load_dataset(tmp_path)) == 10 * expected_count


def test_vector_env_failure_saves_episodes_of_other_envs(tmp_path):
    env = gym.vector.SyncVectorEnv([partial(FailingRig, 6), partial(Rig, length=3), partial(Rig, length=4)])
    with pytest.raises(TrainingError, match="serial port"):
        collect("random", env=env, out=tmp_path)
    assert len(load_dataset(tmp_path)) == 7


def test_failure_in_the_first_episode_leaves_the_directory_reusable(tmp_path):
    with pytest.raises(TrainingError, match="serial port"):
        collect("random", env=partial(FailingRig, 3), out=tmp_path)
    assert len(load_dataset(collect("random", env=Rig, episodes=1, out=tmp_path))) == 10


@pytest.mark.parametrize("max_bytes", np.random.default_rng(0).integers(20_000, 200_000, 4).tolist())
def test_a_full_disk_stops_before_an_episode_that_would_not_fit(max_bytes, tmp_path):
    env, limits = Rig(length=100), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(OSError, match="finished episodes are saved"):
            collect("random", env=env, physical=True, out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    stored_returns = [episode.rewards.sum() for episode in minari.MinariDataset(tmp_path / "data")]
    assert stored_returns == pytest.approx(env.returns)


def test_the_file_is_valid_after_every_transaction(tmp_path):
    appender, generator, expected = HDF5Appender(tmp_path / "file.h5", is_durable=False), np.random.default_rng(0), {}
    for index in range(60):
        with appender.open_transaction() as file:
            file[f"group_{index}/values"] = expected[f"group_{index}/values"] = generator.random(
                generator.integers(3000)
            )
        appender.reserve(int(generator.integers(50_000)))
        with h5py.File(tmp_path / "file.h5") as file:
            assert all(np.array_equal(file[name], values) for name, values in expected.items())
    appender.close()
