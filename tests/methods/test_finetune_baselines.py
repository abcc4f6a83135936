"""The idea of each baseline of `finetune`, against values computed independently."""

import math

import numpy as np
import pytest
import torch
from builders import build_algorithm, make_transitions, read_collected
from formulas import build_perturbed_algorithm, compute_critic_values, compute_gaussian, forward, sample_action
from tensordict import TensorDict
from toys import make_target

from torchrl_suf import finetune, load_policy, resume
from torchrl_suf.core.storage import load_state
from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.data.episodes import WholeEpisodeBuffer
from torchrl_suf.data.samplers import PrefilledSampler, RecentSampler
from torchrl_suf.errors import InputError
from torchrl_suf.methods import FinetuneMethod, register_method, registry
from torchrl_suf.methods.apl import APLOnCQL, APLOnTD3BC
from torchrl_suf.methods.cal_ql import CalQL, write_returns
from torchrl_suf.methods.critics import compute_target_value
from torchrl_suf.methods.ensemble_sac import EnsembleSAC
from torchrl_suf.methods.iql import IQL
from torchrl_suf.methods.pex import PEX
from torchrl_suf.methods.proto import PROTO
from torchrl_suf.methods.sac import SAC
from torchrl_suf.methods.sung import OptimisticActor, SUNGConfig, SUNGOnCQL, SUNGOnTD3BC
from torchrl_suf.methods.xql import XQL
from torchrl_suf.networks.vae import VAE
from torchrl_suf.trainers.batches import sample_batches

POINTS = np.random.default_rng(0).uniform(-1, 1, (50, 2))


def make_constant(parameters, values):
    """Each critic gives one number, whatever it reads."""
    head = parameters["module", "network", "head"]
    head["weight"].data.zero_()
    head["bias"].data.copy_(torch.tensor(values)[:, None])


def call_with_seed(function, *args):
    torch.manual_seed(1)
    return function(*args)


def test_redq_target_is_the_minimum_of_two_random_critics():
    redq, batch = build_algorithm(EnsembleSAC, critics=4), make_transitions(1)
    make_constant(redq.loss.target_qvalue_network_params, [0.0, 1, 2, 3])
    drawn = torch.cat([compute_target_value(redq.loss, batch, batch["action"]) for _ in range(600)])
    assert drawn.long().bincount(minlength=4).div(600).tolist() == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0], abs=0.06)


@pytest.mark.parametrize(("reduction", "value", "entropy"), [("mean", 3.0, -1), ("min", 1.0, -2)])
def test_ensemble_actor_loss_uses_the_critic_reduction(reduction, value, entropy):
    config = {"critic_reduction": reduction, "target_entropy_per_dimension": entropy / 2}
    built, batch = build_algorithm(EnsembleSAC, critics=3, initial_temperature=0.5, **config), make_transitions()
    make_constant(built.loss.qvalue_network_params, [1.0, 2, 6])
    log_prob = call_with_seed(sample_action, built.loss, batch["observation"])[1].mean()
    expected = 0.5 * log_prob - value - math.log(0.5) * (log_prob + entropy)
    assert call_with_seed(built.actor_loss, batch).item() == pytest.approx(expected.item(), rel=1e-4)


def test_redq_with_two_critics_matches_torchrl_sac():
    (redq, loss, batch), sac = build_perturbed_algorithm(EnsembleSAC, initial_temperature=0.5), build_algorithm(SAC)
    sac.loss.load_state_dict(loss.state_dict())
    assert call_with_seed(redq.critic_loss, batch).item() == pytest.approx(
        call_with_seed(sac.critic_loss, batch).item(), rel=1e-5
    )


def test_proto_kl_penalty_is_annealed():
    proto, observation = build_algorithm(PROTO, actor_utd=2), torch.zeros(1, 2)
    for parameters, bias in [
        (proto.loss.actor_network_params, [1.0, 0, 0, math.log(2)]),
        (proto.loss.target_actor_network_params, [0.0, 0, 0, 0]),
    ]:
        head = parameters["module", "0", "module", "network", "head"]
        head["weight"].data.zero_()
        head["bias"].data.copy_(torch.tensor(bias))
    divergence = 1 / 2 + (4 - 1) / 2 - math.log(2)
    for updates, weight in [(0, 2), (1_000_000, 1.1), (5_000_000, 0.2)]:
        proto.loss.actor_updates.fill_(updates)
        assert proto.compute_policy_cost(observation, torch.tensor(3.0)).item() == pytest.approx(
            0.03 + weight * divergence, rel=1e-5
        )


def test_xql_value_minimizes_at_the_log_mean_exp():
    loss, values = build_algorithm(XQL).loss, torch.tensor([0.0, 1, 5])
    value = (2 * (values / 2).exp().mean().log()).requires_grad_()
    loss.loss_value_diff(values - value).sum().backward()
    assert value.grad.item() == pytest.approx(0, abs=1e-6) and loss.temperature == 0.5
    assert loss.loss_value_diff(torch.tensor([2.0])).item() == pytest.approx((math.e - 2) / math.e)


def test_pex_selects_by_q_and_imitates_the_selection():
    (offline, _, batch), pex = build_perturbed_algorithm(IQL), build_algorithm(PEX)
    pex.load_pretrained_weights(offline)
    loss, observation = pex.loss, batch["observation"]
    old, new = compute_gaussian(offline.loss, observation).mean.tanh(), pex.actor.network.mean(observation).tanh()
    assert (loss.qvalue_network_params == offline.loss.qvalue_network_params).all()
    q_difference = compute_critic_values(loss.qvalue_network_params, observation, new).amin(0)
    q_difference = q_difference - compute_critic_values(loss.qvalue_network_params, observation, old).amin(0)
    assert 0 < (q_difference > 0).sum() < len(q_difference)
    torch.testing.assert_close(
        pex.get_acting_actor().act(observation, False), new.where(q_difference[:, None] > 0, old)
    )

    picked = call_with_seed(pex.get_acting_actor().act, observation, True).clamp(-0.999, 0.999)
    assert call_with_seed(pex.actor_loss, batch) == loss.actor_loss(batch.copy().set("action", picked))[0]

    pex.actor.network.log_std.data[:] = -20  # practically deterministic
    chosen = pex.get_acting_actor().act(observation.expand(2000, -1, -1), True)
    new_fraction = ((chosen - old).abs().amax(-1) > 1e-4).float().mean(0)
    assert new_fraction.tolist() == pytest.approx((10 * q_difference).sigmoid().tolist(), abs=0.05)


def test_pex_starting_policy_is_the_pretrained_one(quick, tmp_path):
    pretrained = finetune(**quick | {"steps": 0})
    run = finetune(**quick | {"method": "pex", "pretrained": pretrained, "out": tmp_path / "pex", "steps": 0})
    assert load_policy(run)(POINTS) == pytest.approx(load_policy(pretrained)(POINTS), abs=1e-6)
    assert load_policy(run, "last")(POINTS) != pytest.approx(load_policy(pretrained)(POINTS), abs=1e-3)


def test_cal_ql_clamps_policy_values_at_the_return_to_go():
    cal_ql, batch = (
        build_algorithm(CalQL, cql_samples=1),
        make_transitions().set("return_to_go", torch.full((64, 1), 4.0)),
    )
    batch["return_to_go"][32:] = -100
    make_constant(cal_ql.loss.qvalue_network_params, [1.0, 1])
    torch.manual_seed(1)
    torch.empty(64, 2).uniform_()
    here, there = (sample_action(cal_ql.loss, rows["observation"])[1] for rows in (batch, batch["next"]))
    value = torch.tensor([4.0] * 32 + [1.0] * 32)
    expected = 2 * ((4 * math.e + (value - here).exp() + (value - there).exp()).log() - 1).mean()
    assert call_with_seed(cal_ql.compute_penalty, batch).item() == pytest.approx(expected.item(), rel=1e-4)


def episode(rewards, terminated=False, done=True, stream=0):
    rows = make_transitions(len(rewards)).set(("collector", "traj_ids"), torch.full([len(rewards)], stream))
    is_last = (torch.arange(len(rewards)) == len(rewards) - 1)[:, None]
    after = {"reward": torch.tensor(rewards)[:, None], "done": is_last & done, "terminated": is_last & terminated}
    return rows.update({"next": after, "return_to_go": torch.zeros(len(rewards), 1)})


@pytest.mark.parametrize(
    ("rewards", "terminated", "returns"),
    [([1.0, 2, 4], False, [3, 4, 4]), ([-1.0, -1], False, [-2, -2]), ([-1.0, -1], True, [-1.5, -1])],
)
def test_return_to_go_values(rewards, terminated, returns):
    write_returns(rows := episode(rewards, terminated), gamma=0.5)
    assert rows["return_to_go"].flatten().tolist() == returns


def test_whole_episode_buffer_stores_only_finished_episodes():
    buffer = WholeEpisodeBuffer(episode([0.0]).exclude("collector"), 9, label=lambda rows: write_returns(rows, 0.5))
    buffer.extend(torch.cat([episode([1.0], done=False), episode([8.0], done=False, stream=1)]))
    assert buffer.online_rows == 0
    buffer.extend(torch.cat([episode([2.0], stream=1), episode([2.0, 4], done=False)]))
    buffer.extend(episode([8.0]))
    assert buffer[1:]["return_to_go"].flatten().tolist() == [9, 2, 4, 6, 8, 8]


def sample_numbered_batches(sampler, online):
    buffer = MixedReplayBuffer(make_transitions(100).set("row", torch.arange(100)), 100, batch_size=20, sampler=sampler)
    buffer.extend(make_transitions(online).set("row", 100 + torch.arange(online)))
    return TensorDict.stack([batch.to_tensordict() for batch in sample_batches(buffer, 500, None)])


def test_apl_minibatch_is_entirely_recent_or_not():
    assert not sample_numbered_batches(RecentSampler(100, 0.3, 20, min_online_rows=10, block_size=20), 10)[
        "is_recent"
    ].any()
    batches = sample_numbered_batches(RecentSampler(100, 0.3, 20, min_online_rows=10, block_size=20), 50)
    recent, rows = batches["is_recent"], batches["row"]
    assert (recent == recent[:, :1]).all() and recent.float().mean() == pytest.approx(0.7, abs=0.06)
    assert rows[recent].unique().tolist() == list(range(130, 150)) and len(rows[~recent].unique()) == 150


@pytest.mark.parametrize(("online", "recent"), [(0, 0), (1, 1), (10, 10), (50, 18)])
def test_sung_minibatch_holds_at_most_the_existing_recent_rows(online, recent):
    sampler = build_algorithm(SUNGOnTD3BC, batch_size=20, offline_ratio=0.1).build_sampler(100, 0.1)
    assert sample_numbered_batches(sampler, online)["is_recent"].sum() / 500 == pytest.approx(recent, abs=0.3)


def test_proto_online_buffer_is_prefilled_from_the_dataset():
    rows = sample_numbered_batches(PrefilledSampler(100, 0.5, prefill_count=30), 10)["row"]
    assert (rows < 100).float().mean() == pytest.approx(0.5 + 0.5 * 30 / 40, abs=0.015)


@pytest.mark.parametrize("is_recent", [False, True])
def test_apl_drops_the_constraint_on_recent_minibatches(is_recent):
    apl, loss, batch = build_perturbed_algorithm(APLOnTD3BC)
    batch["is_recent"] = torch.full([64], is_recent)
    action = forward(loss.actor_network_params, batch["observation"]).tanh()
    q = compute_critic_values(loss.qvalue_network_params, batch["observation"], action)[0]
    expected = -2.5 * q.mean() / q.abs().mean() + (not is_recent) * (action - batch["action"]).square().mean()
    assert apl.actor_loss(batch).item() == pytest.approx(expected.item(), rel=1e-5)
    assert (build_algorithm(APLOnCQL).compute_penalty(batch) == 0) == is_recent


def test_vae_returns_the_negative_elbo():
    vae = VAE(2, 1, 4, torch.float32)
    for network, bias in [(vae.encoder, [1.0, math.log(2)]), (vae.decoder, [0.0, 1])]:
        network.head.weight.data.zero_()
        network.head.bias.data.copy_(torch.tensor(bias))
    assert vae(torch.tensor([3.0]), torch.tensor([0.0])).item() == pytest.approx(5 + (2 - math.log(2)) / 2)


@pytest.mark.parametrize(("ranking", "minimum"), [("value", 90), ("uncertainty", 0)])
def test_sung_samples_among_its_finalists(ranking, minimum):
    class Counting:
        def act(self, states, explore):
            return torch.arange(100.0)[:, None, None].expand(100, states.shape[1], 1)

    actor = OptimisticActor(
        Counting(), [lambda _, action: action], lambda _, action: -action[..., 0], SUNGConfig(finalist_ranking=ranking)
    )
    chosen = actor.act(torch.zeros(4000, 1), True).flatten() - minimum
    expected = (torch.arange(10.0) * (-1 if ranking == "value" else 1)).softmax(0)
    assert chosen.long().bincount(minlength=10).div(4000).tolist() == pytest.approx(expected.tolist(), abs=0.025)


def test_sung_constrains_the_most_uncertain_rows():
    sung, loss, batch = build_perturbed_algorithm(SUNGOnTD3BC, batch_size=64)
    sung.vae = lambda observation, _: 1000 * observation[:, 0]
    action = forward(loss.actor_network_params, batch["observation"]).tanh()
    q = compute_critic_values(loss.qvalue_network_params, batch["observation"], action)[0]
    rows = batch["observation"][:, 0].argsort()[-3:]
    expected = -2.5 * q.mean() / q.abs().mean() + 0.05 * (action - batch["action"])[rows].square().mean()
    assert sung.actor_loss(batch).item() == pytest.approx(expected.item(), rel=1e-5)

    on_cql = build_algorithm(SUNGOnCQL, batch_size=64)
    on_cql.vae = sung.vae
    batch["action"].requires_grad_()
    on_cql.compute_penalty(batch).backward()
    assert batch["action"].grad.any(1).nonzero().flatten().tolist() == [rows[-1]]


def test_run_interrupted_in_vae_preparation_resumes_exactly(quick, tmp_path, monkeypatch):
    quick |= {"hyperparameters": {"vae_width": 8}}
    quick |= {"method": "sung", "pretrain_steps": 70, "checkpoint_every": 32, "steps": 4}
    whole, calls, loss = finetune(**quick), iter(range(40)), SUNGOnTD3BC.vae_loss
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SUNGOnTD3BC, "vae_loss", lambda *args: 1 / (39 - next(calls)) and loss(*args))
        finetune(**quick | {"out": tmp_path / "cut"})
    assert load_state(tmp_path / "cut" / "checkpoint.safetensors")["phase"]["name"] == "prepare"
    torch.testing.assert_close(
        *(load_state(run.checkpoint)["phase"]["loss"] for run in (whole, resume(tmp_path / "cut"))), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("method", "updates", "critic_count", "offline_fraction"),
    [
        ("wsrl", (8, 2), 10, 0),
        ("rlpd", (40, 2), 10, 0.5),
        ("redq", (40, 2), 10, 0),
        ("sac", (2, 2), 2, 0),
        ("td3", (2, 1), 2, 0),
    ],
)
def test_preset_update_counts_and_offline_ratios(method, updates, critic_count, offline_fraction, quick, monkeypatch):
    is_offline, gather = [], MixedReplayBuffer.gather

    def record_gather(buffer, index):
        is_offline.extend((index < buffer.offline_rows).tolist() if buffer.online_rows else [])
        return gather(buffer, index)

    monkeypatch.setattr(MixedReplayBuffer, "gather", record_gather)
    run = finetune(**quick | {"method": method, "critic_utd": None, "warmup_steps": 10, "pretrain_steps": 1})
    assert (run.summary["critic_updates"], run.summary["actor_updates"]) == updates
    assert np.mean(is_offline) == pytest.approx(offline_fraction, abs=0.08)
    assert (
        len(load_state(run.checkpoint)["phase"]["loss"]["qvalue_network_params.module.network.head.bias"])
        == critic_count
    )


def test_layer_norm_actor_agrees_on_single_and_batched_observations(quick):
    policy = load_policy(finetune(**quick, layer_norm="all"))
    assert np.array([policy(point) for point in POINTS]) == pytest.approx(policy(POINTS), abs=1e-5)


def test_sac_needs_no_dataset_and_warms_up_with_uniform_actions(quick):
    bounds = {"env_kwargs": {"low": (0, 2), "high": (1, 10)}, "dataset": ()}
    run = resume(finetune(**quick | bounds | {"method": "sac", "steps": 200, "eval_every": 200}), steps=400)
    actions = read_collected(run)["action"]
    assert actions.mean(0).tolist() == pytest.approx([0.5, 6], rel=0.08)
    assert actions.std(0).tolist() == pytest.approx([12**-0.5, 8 * 12**-0.5], rel=0.08)


@pytest.mark.parametrize("method", ["auto", "pex"])
def test_pretraining_without_an_environment_can_be_loaded(method, quick):
    offline = quick | {"env": "none", "steps": 0, "eval_episodes": 0, "backbone": "iql"}
    other = finetune(**offline | {"method": method, "out": quick["out"].with_name("other")})
    assert (load_policy(other)(POINTS) == load_policy(finetune(**offline))(POINTS)).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "pex", "backbone": "cql"}, "backbone of pex must be one of iql, not cql"),
        ({"method": "rlpd", "dataset": ()}, "give a dataset"),
        ({"method": "sac", "dataset": (), "env": None}, "give one with --env"),
        ({"method": "sac", "env": "none", "steps": 0}, "need an environment"),
        ({"method": "sac", "dataset": (), "env": lambda: make_target(high=(np.inf, 1))}, "no bounds"),
        ({"critics": 1}, "from 2 to 256"),
    ],
)
def test_invalid_settings_are_refused(settings, message, quick):
    with pytest.raises(InputError, match=message):
        finetune(**quick | settings)
    assert not quick["out"].exists()


CUSTOM_METHOD = FinetuneMethod("Mine", "none", {"iql": SAC}, {"actor_utd": 1 / 3})


def test_entry_point_registers_a_method(quick, tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[torchrl_suf.methods]\nmine = {__name__}:CUSTOM_METHOD\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_finetune_methods", dict(registry.FINETUNE))
    registry._register_installed.cache_clear()
    assert finetune(**quick | {"method": "mine"}).summary["actor_updates"] == 4
    with pytest.raises(InputError, match="already has"):
        register_method("suf", CUSTOM_METHOD)
