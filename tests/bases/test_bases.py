import pickle
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from residual_toys import CountingPolicy, Drift, Reach
from stable_baselines3 import SAC
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import GymWrapper, TransformedEnv, check_env_specs
from torchrl.modules import GRUModule

from torchrl_suf.envs import ResidualAction, ResidualActionWrapper, VectorResidualActionWrapper
from torchrl_suf.errors import InputError

WEIGHT = np.float32([[0.5, -0.2], [0.1, 0.3]])


def build_linear():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor(WEIGHT)
    return layer


def export_onnx(module, example, path, **options):
    torch.onnx.export(module, (example,), path, input_names=["x"], dynamo=False, **options)
    return path


def collect_observations(base, count, steps=4, make_env=Reach, **options):
    """Return the wrapper's observations, including the base actions, with shape `[steps, count, ...]`."""
    env = VectorResidualActionWrapper(SyncVectorEnv([make_env] * count), base, 0.1, **options)
    history = [env.reset(seed=0)[0]] + [env.step(np.zeros((count, 2)))[0] for _ in range(steps - 1)]
    return {name: np.stack([step[name] for step in history]) for name in history[0]}


def act_on_batch(observations):
    return observations[:, :] @ WEIGHT.T


def act_on_each_row(observations):
    return np.stack([WEIGHT @ (row * np.ones(2)) for row in observations])


def act_in_place(observation):
    observation[:] = observation @ WEIGHT.T
    return observation


LINEAR_BASES = {
    "unbatched": lambda directory: lambda observation: WEIGHT @ observation,
    "by index": lambda directory: lambda x: [0.5 * x[0] - 0.2 * x[1], 0.1 * x[0] + 0.3 * x[1]],
    "batches only": lambda directory: act_on_batch,
    "iterates over a single observation": lambda directory: act_on_each_row,
    "overwrites its input": lambda directory: act_in_place,
    "torch function": lambda directory: lambda x: torch.matmul(x, torch.tensor(WEIGHT).T),
    "module": lambda directory: build_linear(),
    "float64 module": lambda directory: build_linear().double(),
    "module that needs a batch": lambda directory: nn.Sequential(nn.Flatten(), build_linear()),
    "tensordict module": lambda directory: TensorDictModule(build_linear(), ["observation"], ["action"]),
    "onnx": lambda directory: export_onnx(
        build_linear(), torch.zeros(1, 2), directory / "a.onnx", dynamic_axes={"x": [0]}
    ),
    "onnx with batch size 1": lambda directory: export_onnx(build_linear(), torch.zeros(1, 2), directory / "a.onnx"),
    "onnx with no batch": lambda directory: export_onnx(build_linear(), torch.zeros(2), directory / "a.onnx"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [1, 2, 3])  # 2 is also the size of an observation and of an action
@pytest.mark.parametrize("base_type", LINEAR_BASES)
def test_each_base_type_returns_expected_action(base_type, count, tmp_path):
    observed = collect_observations(LINEAR_BASES[base_type](tmp_path), count)
    assert observed["base_action"] == pytest.approx(observed["observation"] @ WEIGHT.T, abs=1e-6)
    assert observed["observation"][1:] == pytest.approx(
        (observed["observation"] + 0.5 * observed["base_action"])[:-1], abs=1e-6
    )


class UnitNorm(nn.Module):
    def forward(self, observation):
        return observation / observation.norm()


@pytest.mark.parametrize("base", [lambda x: x / np.linalg.norm(x), UnitNorm()])
def test_batch_dependent_base_is_called_unbatched(base):
    observed = collect_observations(base, 3)
    assert np.linalg.norm(observed["base_action"], axis=-1) == pytest.approx(np.ones((4, 3)))


def test_stochastic_function_samples_per_env():
    rng = np.random.default_rng(0)
    actions = collect_observations(lambda x: 0 * x + rng.normal(size=2), 3)["base_action"]
    assert len(np.unique(actions)) == actions.size


def test_stable_baselines_acts_deterministically():
    model = SAC("MlpPolicy", Reach(), buffer_size=1, policy_kwargs={"net_arch": [8]}, device="cpu")
    observed = collect_observations(model, 3)
    expected = model.predict(observed["observation"].reshape(-1, 2), deterministic=True)[0]
    assert observed["base_action"].reshape(-1, 2) == pytest.approx(expected, abs=1e-6)


def test_recurrent_predict_keeps_state_per_env():
    class SummingPredictor:
        def predict(self, observation, state=None, deterministic=False):
            total = observation + (0 if state is None else state)
            return 0.1 * total, total

    observed = collect_observations(SummingPredictor(), 3)
    assert observed["base_action"] == pytest.approx(0.1 * observed["observation"].cumsum(0), abs=1e-6)


def test_recurrent_tensordict_module_keeps_state():
    memory = GRUModule(2, 2, in_key="observation", out_key="memory")
    observed = collect_observations(
        TensorDictSequential(memory, TensorDictModule(nn.Identity(), ["memory"], ["action"])), 2
    )
    expected = memory.gru(torch.tensor(observed["observation"]).transpose(0, 1))[0].transpose(0, 1)
    assert observed["base_action"] == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_base_module_is_unmodified_and_gets_no_gradients():
    base = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
    before = deepcopy(base.state_dict())
    env = TransformedEnv(GymWrapper(Reach()), ResidualAction(base, 0.1))
    rollout = env.rollout(5)
    assert not rollout["base_action"].requires_grad and not list(env.parameters())
    assert all(module.training for module in base.modules()) and all(p.requires_grad for p in base.parameters())
    torch.testing.assert_close(base.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(rollout["base_action"], base.eval()(rollout["observation"]))


def test_wrappers_isolate_state_of_shared_base():
    base = CountingPolicy()
    first, second = (ResidualActionWrapper(Drift(9), base) for _ in range(2))
    first.reset()
    first.step(np.zeros(2))
    second.reset()
    assert first.step(np.zeros(2))[0]["base_action"][0] == pytest.approx(0.3)
    assert (base.calls, base.resets) == (3, 1)


def test_uncopyable_stateful_base_is_rejected_for_vector_env():
    def base(observation):
        return observation

    base.reset = lambda: None
    with pytest.raises(InputError, match=r"envs=1.*eval_episodes"):
        collect_observations(base, 2)


def decode_camera(observation):
    return (observation["camera"][..., 0, 0, :2] - 128.0) / 50


def test_base_takes_images_and_provides_features():
    observed = collect_observations(
        lambda x: -decode_camera(x), 2, make_env=partial(Reach, with_camera=True), features=decode_camera
    )
    assert observed["features"] == pytest.approx(observed["state"], abs=0.021)
    assert (observed["base_action"] == -observed["features"]).all()
    transform = ResidualAction(lambda x: -decode_camera(x), features=decode_camera, in_keys=["camera", "observation"])
    env = TransformedEnv(GymWrapper(Reach(with_camera=True)), transform)
    check_env_specs(env)
    rollout = env.rollout(3)
    torch.testing.assert_close(rollout["base_action"], -rollout["observation"], atol=0.021, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_onnx_base_is_pickled_with_wrapper(tmp_path):
    path = export_onnx(build_linear(), torch.zeros(2), tmp_path / "a.onnx")
    saved = pickle.dumps(ResidualActionWrapper(gym.make("Reach-v0"), path))
    path.write_bytes(b"no longer a model")
    observed, _ = pickle.loads(saved).reset(seed=0)
    assert observed["base_action"] == pytest.approx(WEIGHT @ observed["observation"])
    with pytest.raises(InputError, match="cannot be read as ONNX"):
        ResidualActionWrapper(Reach(), path)
