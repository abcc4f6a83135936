import multiprocessing
import pickle
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from residual_toys import BASES, HIGH, LOW, CountingPolicy, Drift, chunked, compute_expected_actions, single
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv, TransformedEnv, check_env_specs

from torchrl_suf.envs import ExplorationSchedule, ResidualAction, ResidualActionWrapper, VectorResidualActionWrapper
from torchrl_suf.errors import InputError

LENGTHS = (4, 7, 5)
BOUND = [0.3, 0.1]
parametrize_bases = pytest.mark.parametrize(("make_base", "history"), BASES.values(), ids=BASES)


def sample_residuals(*shape):
    return np.random.default_rng(0).uniform(-1, 1, (*shape, 2)).astype(np.float32)


def make_torchrl_env(length):
    return GymWrapper(Drift(length))


def make_transformed_env(length, make_base=lambda: single, history=None, schedule=None):
    return TransformedEnv(
        make_torchrl_env(length), ResidualAction(make_base(), BOUND, history=history, schedule=schedule)
    )


def run_steps(env, steps):
    infos, done = [], True
    for residual in steps:
        if done:
            env.reset()
        *_, done, _, info = env.step(residual)
        infos.append(info)
    return {name: np.array([info[name] for info in infos]) for name in infos[0]}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_residual_reproduces_stochastic_base_exactly(dtype):
    def make_base():
        rng = np.random.default_rng(3)
        return lambda observation: np.tanh(observation[:3] + rng.normal(size=3)).astype(dtype)

    plain, base = gym.make("Hopper-v5"), make_base()
    wrapped = ResidualActionWrapper(gym.make("Hopper-v5"), make_base(), 0.3)
    observation, _ = plain.reset(seed=1)
    wrapped.reset(seed=1)
    for _ in range(30):
        observation, reward, *_ = plain.step(base(observation))
        wrapped_observation, wrapped_reward, *_ = wrapped.step(np.zeros(3, np.float32))
        assert (wrapped_observation["observation"] == observation).all() and wrapped_reward == reward


@parametrize_bases
def test_wrapper_matches_reference(make_base, history):
    env = ResidualActionWrapper(Drift(7), make_base(), BOUND, history=history)
    assert run_steps(env, sample_residuals(30))["env_action"] == pytest.approx(
        compute_expected_actions(7, make_base, history, sample_residuals(30), BOUND)
    )


@parametrize_bases
@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_wrapper_matches_reference_per_env(make_base, history, mode):
    inner = SyncVectorEnv([partial(Drift, length) for length in LENGTHS], autoreset_mode=mode)
    env = VectorResidualActionWrapper(inner, make_base(), BOUND, history=history)
    observations, _ = env.reset(seed=0)
    requested, executed = [[], [], []], [[], [], []]
    for residual in sample_residuals(40, 3):
        base_actions = observations["base_action"]
        observations, _, done, _, infos = env.step(residual)
        assert env.observation_space.contains(observations)
        for i in np.flatnonzero(infos["_residual"]):
            requested[i].append(residual[i])
            executed[i].append(infos["env_action"][i])
            assert executed[i][-1] == pytest.approx(
                (base_actions[i] + [0.6, 0.4] * residual[i]).clip(LOW, HIGH), abs=1e-6
            )
        if mode is AutoresetMode.SAME_STEP and done.any():
            final = infos["final_obs"][done.argmax()]
            assert env.single_observation_space.contains(final) and final["observation"][0] == 0
        if mode is AutoresetMode.DISABLED and done.any():
            observations, _ = env.reset(options={"reset_mask": done})
    for length, env_requested, env_executed in zip(LENGTHS, requested, executed, strict=True):
        assert len(env_requested) >= 32
        assert np.array(env_executed) == pytest.approx(
            compute_expected_actions(length, make_base, history, env_requested, BOUND), abs=1e-4
        )


def assert_rollout_matches_reference(env, make_base, history):
    try:
        check_env_specs(env)
        rollout = env.rollout(24, break_when_any_done=False)
    finally:
        env.close()
    for length, trajectory in zip(LENGTHS, rollout, strict=True):
        expected = compute_expected_actions(length, make_base, history, trajectory["action"].numpy(), BOUND)
        assert trajectory["next", "env_action"].numpy() == pytest.approx(expected, abs=1e-4)
        displacement = trajectory["next", "observation"] - trajectory["observation"]
        assert displacement[:, 1:].numpy() == pytest.approx(expected, abs=1e-4)


@parametrize_bases
@pytest.mark.parametrize("is_per_worker", [True, False])
def test_transform_matches_reference_with_serial_env(make_base, history, is_per_worker):
    if is_per_worker:
        env = SerialEnv(3, [partial(make_transformed_env, length, make_base, history) for length in LENGTHS])
    else:
        batched = SerialEnv(3, [partial(make_torchrl_env, length) for length in LENGTHS])
        env = TransformedEnv(batched, ResidualAction(make_base(), BOUND, history=history))
    assert_rollout_matches_reference(env, make_base, history)


@pytest.mark.slow
@pytest.mark.parametrize("is_per_worker", [True, False])
def test_transform_matches_reference_with_parallel_env(is_per_worker):
    make_base, history = BASES["chunked"]
    if is_per_worker:
        env = ParallelEnv(3, [partial(make_transformed_env, length, make_base, history) for length in LENGTHS])
    else:
        batched = ParallelEnv(3, [partial(make_torchrl_env, length) for length in LENGTHS])
        env = TransformedEnv(batched, ResidualAction(chunked, BOUND, history=history))
    assert_rollout_matches_reference(env, make_base, history)


def test_transform_matches_reference_with_gymnasium_vector_env():
    factories = [partial(Drift, length) for length in LENGTHS]
    batched = GymWrapper(SyncVectorEnv(factories, autoreset_mode=AutoresetMode.SAME_STEP))
    env = TransformedEnv(batched, ResidualAction(chunked, BOUND, history=2))
    assert_rollout_matches_reference(env, *BASES["chunked"])


def test_transform_handles_native_autoreset():
    def make_autoreset_env(length):
        class AutoresetDrift(Drift):
            def step(self, action):
                observation, reward, done, *rest = super().step(action)
                return self.reset()[0] if done else observation, reward, done, *rest

        return GymWrapper(AutoresetDrift(length))

    env = TransformedEnv(make_autoreset_env(4), ResidualAction(chunked, BOUND, history=2))
    env._torchrl_native_autoreset = True  # as TorchRL sets it for Isaac Lab and mjlab
    rollout = env.rollout(12, break_when_any_done=False)
    expected = compute_expected_actions(4, *BASES["chunked"], rollout["action"].numpy(), BOUND)
    assert rollout["action"].ne(0).all()
    assert (rollout["base_action"] + torch.tensor([0.6, 0.4]) * rollout["action"]).numpy() == pytest.approx(
        expected, abs=1e-4
    )


def test_finished_envs_do_not_advance_schedule():
    batched = SerialEnv(3, [partial(make_torchrl_env, length) for length in LENGTHS])
    schedule = ExplorationSchedule(1000)
    env = TransformedEnv(batched, ResidualAction(single, BOUND, schedule=schedule))
    env.rollout(20, break_when_any_done=False, break_when_all_done=True)
    assert schedule.decisions == sum(LENGTHS)


def test_transform_on_batched_env_calls_base_once_per_step():
    shapes = []

    def base(observation):
        shapes.append(observation.shape)
        return np.float32([1, 6]) + np.sin(observation[..., :2])

    transform = ResidualAction(base, 0.1, batched=True)
    env = TransformedEnv(SerialEnv(3, [partial(make_torchrl_env, 50 + i) for i in range(3)]), transform)
    start = env.reset()
    shapes.clear()
    env.rollout(20, tensordict=start, auto_reset=False)
    assert shapes == [(3, 3)] * 20


def test_residual_is_bounded_on_asymmetric_action_range():
    env = ResidualActionWrapper(Drift(5), lambda observation: np.float32([2.8, 6]), BOUND)
    actions = run_steps(env, np.concatenate([5 * sample_residuals(200), [[np.inf, -np.inf]]]))["env_action"]
    assert actions.min(0) == pytest.approx([2.8 - 0.3 * 2, 6 - 0.1 * 4])
    assert actions.max(0) == pytest.approx([3, 6 + 0.1 * 4])


def test_gate_follows_schedule_and_is_constant_within_chunk():
    schedule = ExplorationSchedule(2000)
    env = ResidualActionWrapper(Drift(6), chunked, BOUND, schedule=schedule, history=2)
    env.reset(seed=0)
    steps = run_steps(env, requested := sample_residuals(7500))
    gates = steps["gate"].reshape(-1, 3)
    assert (gates == gates[:, :1]).all()
    assert gates[:, 0].reshape(5, 500).mean(1) == pytest.approx([0.125, 0.375, 0.625, 0.875, 1], abs=0.06)
    assert (steps["residual"] == requested * steps["gate"][:, None]).all()
    assert steps["env_action"] == pytest.approx(
        compute_expected_actions(6, lambda: chunked, 2, steps["residual"], BOUND), abs=1e-4
    )


def test_collector_stores_executed_residual():
    env = make_transformed_env(5, schedule=ExplorationSchedule(200))
    collector = Collector(env, None, frames_per_batch=100, total_frames=100, postproc=ResidualAction.store_executed)
    (batch,) = collector
    gates = batch["next", "gate"].squeeze(1)
    assert 5 < gates.sum() < 50
    assert (batch["action"][~gates] == 0).all() and (batch["action"][gates] != 0).all()
    assert batch["next", "env_action"].numpy() == pytest.approx(
        compute_expected_actions(5, lambda: single, None, batch["action"].numpy(), BOUND), abs=1e-4
    )


@pytest.mark.slow
def test_schedule_is_shared_with_parallel_env_workers():
    schedule = ExplorationSchedule(10**6)
    env = ParallelEnv(2, lambda: make_transformed_env(50, schedule=schedule))
    try:
        for fraction in (0, 0.5, 1):
            schedule.decisions = int(fraction * 10**6)
            gates = env.rollout(300, break_when_any_done=False)["next", "gate"].float()
            assert gates.mean((1, 2)).tolist() == pytest.approx([fraction] * 2, abs=0.1)
            assert fraction != 0.5 or ((gates[0] != gates[1]).any() and schedule.decisions == 500_600)
    finally:
        env.close()


def test_unpickled_schedule_keeps_count_after_original_is_deleted():
    schedule = ExplorationSchedule(10)
    deepcopy(schedule).advance(3)
    saved = pickle.dumps(schedule)
    del schedule
    assert pickle.loads(saved).probability == 0.3


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped version|render modes)")
@pytest.mark.parametrize("schedule", [None, 20])
def test_wrapper_passes_gymnasium_env_checker(schedule):
    schedule = schedule and ExplorationSchedule(10**6, decisions=500_000)
    check_env(ResidualActionWrapper(gym.make("Drift-v0"), single, BOUND, schedule=schedule), skip_render_check=True)


def test_wrapper_is_recreated_from_spec():
    env = gym.make(ResidualActionWrapper(gym.make("Drift-v0", length=5), single, BOUND).spec)
    assert run_steps(env, sample_residuals(8))["env_action"] == pytest.approx(
        compute_expected_actions(5, lambda: single, None, sample_residuals(8), BOUND)
    )


def step_each(envs):
    return [env.step(np.ones(env.action_space.shape, np.float32))[4]["env_action"] for env in envs]


def test_wrappers_continue_episode_in_spawned_process():
    schedule = ExplorationSchedule(100, decisions=50)
    vector = SyncVectorEnv([partial(Drift, length) for length in LENGTHS])
    envs = [
        ResidualActionWrapper(Drift(5), CountingPolicy(), BOUND),
        VectorResidualActionWrapper(vector, chunked, BOUND, history=2),
        ResidualActionWrapper(Drift(5), single, 0, schedule=schedule),
    ]
    for env in envs:
        env.reset(seed=0)
    step_each(envs)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        remote_actions = pool.apply(step_each, [envs])
    assert schedule.decisions == 52
    assert all((a == b).all() for a, b in zip(remote_actions, step_each(envs), strict=True))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ResidualActionWrapper(gym.make("CartPole-v1"), single), "continuous"),
        (lambda: ResidualActionWrapper(Drift(), single, -0.1), "not negative"),
        (lambda: ResidualActionWrapper(Drift(), single, [0.1] * 3), "one per action dimension"),
        (lambda: ResidualActionWrapper(Drift(), single, schedule=100), "ExplorationSchedule"),
        (lambda: ResidualActionWrapper(Drift(), CountingPolicy), "a base must be"),
        (
            lambda: ResidualActionWrapper(Drift(), lambda observation: observation).reset(),
            r"shape \(3,\), not an action",
        ),
        (lambda: run_steps(ResidualActionWrapper(Drift(), lambda observation: [np.nan, 0]), [[0, 0]]), "base is NaN"),
        (lambda: run_steps(ResidualActionWrapper(Drift(), single), [[np.nan, 0]]), "residual is NaN"),
        (
            lambda: ReplayBuffer(storage=LazyTensorStorage(9), transform=ResidualAction(single)).extend(
                make_transformed_env(5).rollout(3)
            ),
            "belongs on an environment",
        ),
    ],
)
def test_invalid_input_error_names_cause(build, message):
    with pytest.raises(InputError, match=message):
        build()
