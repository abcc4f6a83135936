"""`finetune --method auto`: its loss, its hook, and whole runs."""

import numpy as np
import pytest
import torch
from builders import build_algorithm, make_transitions, read_collected, read_metrics
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ValueOperator
from toys import collect_rollout, write_hdf5

from torchrl_suf import ReachLoss, finetune, load_policy
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.methods.reach import Auto, Reach
from torchrl_suf.trainers import UpdateRatioHook

POINTS = np.random.default_rng(0).uniform(-1, 1, (200, 2))


class LinearCritic(nn.Module):
    """Its action gradient is the observation, times a weight."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, observation, action):
        return (self.weight * observation * action).sum(-1, keepdim=True)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6, 0.0])
def test_actor_regresses_on_the_action_moved_along_the_action_gradient(scale):
    actor = TensorDictModule(nn.Linear(2, 2), ["observation"], ["action"])
    critics = [
        ValueOperator(LinearCritic([scale * w for w in pair]), ["observation", "action"]) for pair in [(1, 3), (3, 1)]
    ]
    loss, rows = ReachLoss(actor, critics, bounds=(-1.0, 1.0), reach=0.05), make_transitions()
    rows["imitation_weight"] = torch.rand(64, 1)
    gradient_direction = rows["observation"].numpy()
    step = bool(scale) * gradient_direction / np.sqrt((gradient_direction**2).mean())
    target = (rows["action"].numpy() + 0.05 * step).clip(-1, 1)
    action = actor.module(rows["observation"])
    value, _ = loss.actor_loss(rows)
    (gradient,) = torch.autograd.grad(value, actor.module.bias, retain_graph=True)
    expected = (rows["imitation_weight"].numpy() * (action.detach().numpy() - target)).mean(0)
    assert gradient.numpy() == pytest.approx(expected, rel=1e-4)
    assert torch.autograd.grad(value, list(loss.qvalue_network_params.parameters()), allow_unused=True) == (None,)


def test_critic_target_is_discounted_over_n_steps():
    built, rows = build_algorithm(Reach, gamma=0.9), make_transitions()
    rows["steps_to_next_obs"] = torch.randint(1, 6, (64, 1))
    metadata = built.loss.value_loss(rows)[1]
    after = 0.9 ** rows["steps_to_next_obs"] * ~rows["next", "terminated"] * metadata["next_state_value"][:, None]
    torch.testing.assert_close(metadata["target_value"], (rows["next", "reward"] + after).flatten())


def test_acting_actor_is_a_polyak_average():
    built = build_algorithm(Auto)
    built.fit_dataset_statistics(MixedReplayBuffer(make_transitions(), 1, prepare=built.prepare_transitions))
    acting, update = built.get_acting_actor(), built.build_online_updates()["actor"]
    expected = acting.network.head.bias.clone()
    for _ in range(3):
        update.optimizer.param_groups[0]["lr"] = 0.1
        update.apply_gradient_step(make_transitions())
        expected += 0.002 * (built.actor.network.head.bias.detach() - expected)
    torch.testing.assert_close(acting.network.head.bias, expected)
    assert (built.actor.network.head.bias - expected).abs().min() > 0.01


@pytest.mark.parametrize(
    ("returns", "weights"),
    [
        ([-4, 2, 8] * 4, [0, 1, 2] * 4),
        ([3] * 12, [1] * 12),
        ([-4, 2, 8], [1] * 3),  # too few episodes
        ([-100] * 11 + [-1], [1] * 12),  # one episode would hold all the weight
    ],
)
def test_episodes_are_weighted_by_return(returns, weights):
    built, rows = build_algorithm(Reach), make_transitions(2 * len(returns))
    rewards = torch.tensor(returns).repeat_interleave(2)[:, None] / 2
    rows["next"].update({"reward": rewards, "done": torch.arange(len(rows))[:, None] % 2 == 1})
    buffer = MixedReplayBuffer(rows, 1, prepare=built.prepare_transitions)
    built.fit_dataset_statistics(buffer)
    buffer.extend(rows[:1])
    assert buffer[:]["imitation_weight"].flatten().tolist() == pytest.approx([*np.repeat(weights, 2), 1])


@pytest.mark.parametrize("method", ["suf", "constrained"])
def test_other_methods_continue_from_the_averaged_actor(method, quick):
    run = finetune(**quick | {"backbone": "reach", "method": method})
    offline, start, *_ = read_metrics(run)
    assert start["return"] == offline["return"]
    assert start["reach"] == (offline["reach"] if method == "constrained" else "")


@pytest.mark.parametrize("actor_utd", [0.5, 2])
def test_reach_doubles_from_a_quarter_of_the_action_rmse_to_all_of_it(actor_utd):
    built, reaches = build_algorithm(Auto, actor_utd=actor_utd, actor_ramp_steps=8), []
    built.fit_dataset_statistics(
        buffer := MixedReplayBuffer(
            make_transitions().set("action", torch.ones(64, 2)), 1, batch_size=4, prepare=built.prepare_transitions
        )
    )
    hook = UpdateRatioHook({"actor": built.build_online_updates()["actor"]}, buffer, compile=False)
    for _ in range(4):
        reaches.append(built.loss.reach.item())
        hook.advance(10)
    assert reaches == pytest.approx([0.125, 0.25, 0.5, 0.5], rel=1e-5)


def collect_noisy_log(noise_std, bias=0.0):
    generator = np.random.default_rng(0)
    return collect_rollout(
        steps=2000, act=lambda point: np.float32(point / 2 + bias + generator.normal(0, noise_std, 2)).clip(-1, 1)
    )


@pytest.fixture
def auto(quick, without_inductor):
    learning = {"hidden": (32, 32), "batch_size": 64, "critic_lr": 3e-3, "actor_lr": 3e-3, "gamma": 0.3, "tau": 0.05}
    return quick | learning | {"method": "auto", "compile": True, "pretrain_steps": 200, "actor_ramp_steps": 50}


@pytest.mark.parametrize(("noise_std", "noise"), [(0.0, 0.05), (0.1, 0.1), (0.3, 0.3)])
@pytest.mark.slow
def test_exploration_std_equals_the_action_rmse(noise_std, noise, auto):
    run = finetune(**auto | {"dataset": collect_noisy_log(noise_std), "steps": 50, "eval_every": 50})
    rows, start = read_collected(run), load_policy(run)
    assert (rows["action"] - start(rows["observation"])).std() == pytest.approx(noise, rel=0.25)
    assert (load_policy(run, explore=True)(POINTS) - start(POINTS)).std() == pytest.approx(noise, rel=0.2)
    assert load_policy(run, "last")(POINTS) == pytest.approx(start(POINTS), abs=1e-6), (
        "the actor is frozen during the critic warm-up"
    )


@pytest.mark.parametrize("backbone", ["reach", "iql", "td3bc", "cql"])
@pytest.mark.slow
def test_auto_continues_from_every_backbone(backbone, auto):
    settings = {"dataset": collect_noisy_log(0.2, bias=0.2), "backbone": backbone, "cql_samples": 2, "td3bc_alpha": 0.1}
    online = {"steps": 400, "eval_every": 400, "eval_episodes": 10, "actor_utd": 1, "critic_utd": 1, "iql_beta": 0.1}
    run = finetune(**auto | settings | online | {"cql_weight": 50})
    offline, start, _ = (float(row["return"]) for row in read_metrics(run))
    assert start == pytest.approx(offline, rel=1e-5), "the hand-over keeps the policy"
    assert run.summary["final_return"] > 0.9 * start  # returns are negative


@pytest.mark.slow
def test_result_is_invariant_to_the_reward_unit(auto, tmp_path):
    actions = []
    for unit in (1, 128, 1 / 128):
        columns = collect_noisy_log(0.2)
        columns["rewards"] *= unit
        settings = {"dataset": write_hdf5(tmp_path / f"{unit}.h5", **columns), "out": tmp_path / f"run-{unit}"}
        online = {"env_kwargs": {"unit": unit}, "pretrain_steps": 20, "steps": 100, "eval_every": 100}
        actions.append(load_policy(finetune(**auto | settings | online), "last")(POINTS))
    assert (actions[0] == actions[1]).all() and (actions[0] == actions[2]).all()
