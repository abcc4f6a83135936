"""Hyperparameters without a flag: their precedence, validation, storage and sweeps."""

import json

import numpy as np
import pytest
import torch
from builders import read_metrics
from paths import ROOT
from residual_toys import biased_reach

from torchrl_suf import decorate, finetune, load_policy, resume
from torchrl_suf.config.settings import DecorateSettings, FinetuneSettings
from torchrl_suf.core.storage import load_state
from torchrl_suf.errors import InputError
from torchrl_suf.methods import SAC, TD3, FinetuneMethod, Method, register_method, registry, residual_adapters
from torchrl_suf.methods.reach import AutoConfig
from torchrl_suf.sweeps.grid import read_study
from torchrl_suf.sweeps.jobs import plan_jobs


def get_initial_lr(run, update):
    group = load_state(run.checkpoint)["phase"]["hook"][f"{update}_optimizer"]["param_groups"][0]
    return group.get("initial_lr", group["lr"])


def test_hyperparameter_reaches_the_optimizer_and_config_json(quick):
    run = finetune(**quick | {"method": "auto", "actor_lr": 0.01}, hyperparameters={"actor_lr_scale": np.float32(0.5)})
    assert get_initial_lr(run, "actor") == pytest.approx(0.005)
    stored = json.loads(run.config.read_text())["resolved_hyperparameters"]
    assert (stored["online"]["actor_lr_scale"], stored["online"]["critic_tau_scale"]) == (0.5, 4)
    assert (stored["pretrain"]["critic_tau_scale"], stored["pretrain"]["n_steps"]) == (1, 5)


def test_resume_keeps_stored_hyperparameters_when_a_default_changes(quick, monkeypatch):
    run = finetune(**quick | {"method": "auto"}, hyperparameters={"min_action_rmse": 0.4})
    monkeypatch.setattr(AutoConfig, "max_action_rmse", 0.01)
    assert load_state(resume(run, steps=24).checkpoint)["phase"]["loss"]["reach"] >= 0.25 * 0.4


@pytest.mark.parametrize(
    ("keywords", "actor_lr", "actor_updates"),
    [({}, 0.01 / 3, 16), ({"hyperparameters": {"actor_lr": 0.5, "actor_utd": 2}}, 0.5, 64)],
)
def test_decorate_scales_actor_rates_with_its_flags(keywords, actor_lr, actor_updates, tmp_path):
    sizes = {"steps": 64, "warmup": 32, "envs": 4, "batch_size": 8, "eval_episodes": 0, "compile": False}
    run = decorate(biased_reach, env="Reach-v0", out=tmp_path, lr=0.01, utd=1, **sizes, **keywords)
    assert get_initial_lr(run, "actor") == pytest.approx(actor_lr)
    assert (run.summary["critic_updates"], run.summary["actor_updates"]) == (32, actor_updates)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hyperparameters": {"vae_width": 8}}, "SAC has no hyperparameter 'vae_width'; it has .*n_steps"),
        ({"hyperparameters": {"gamma": 0.5}}, "use the flag or keyword gamma"),
        ({"hyperparameters": {"n_steps": 0}}, "n_steps must be"),
        ({"hyperparameters": {"n_steps": "3"}}, "n_steps must be of type int"),
        ({"method": "auto", "hyperparameters": {"policy_noise": 0.9}}, "no hyperparameter 'policy_noise'"),
        ({"hyperparameters": {"pretrain_actor_lr_scale": 2}}, "online phase of SAC has no"),
        ({"hyperparameters": {"target_entropy_per_dimension": np.nan}}, "not NaN"),
        ({"n_steps": 3}, "belongs in hyperparameters"),
        ({"method": "sac", "pretrain_hyperparameters": {"n_steps": 2}}, "has no backbone"),
    ],
)
def test_invalid_hyperparameters_are_refused_before_any_write(settings, message, quick):
    with pytest.raises(InputError, match=message):
        finetune(**quick | {"method": "suf"} | settings)
    assert not quick["out"].exists()


@pytest.mark.parametrize(
    "settings",
    [DecorateSettings(out="", method=name) for name in registry.DECORATE]
    + [
        FinetuneSettings(out="", method=name, backbone=backbone)
        for name, method in registry.FINETUNE.items()
        for backbone in method.online
    ],
    ids=lambda settings: f"{settings.method}-{getattr(settings, 'backbone', 'decorate')}",
)
def test_presets_are_applied_and_survive_json(settings):
    for spec in registry.find_specs(settings).values():
        config = spec.build_config(settings, json.loads(json.dumps(spec.resolve_hyperparameters(settings, {}))))
        assert vars(config) == vars(config) | spec.presets == spec.defaults


def test_every_hyperparameter_is_documented():
    all_settings = [DecorateSettings(out="", method=name) for name in registry.DECORATE]
    for name, method in registry.FINETUNE.items():
        all_settings += [FinetuneSettings(out="", method=name, backbone=backbone) for backbone in method.online]
    specs = [(spec, settings) for settings in all_settings for spec in registry.find_specs(settings).values()]
    names = {name for spec, settings in specs for name in spec.resolve_hyperparameters(settings, {})}
    page = (ROOT / "docs/reference/hyperparameters.md").read_text()
    assert len(names) > 50 and not [name for name in names if f"`{name}`" not in page]


@pytest.mark.parametrize("backbone", ["td3bc", "reach"])
def test_online_exploration_std_replaces_that_of_the_backbone(backbone, quick):
    run = finetune(**quick | {"method": "constrained", "backbone": backbone}, hyperparameters={"exploration_std": 0.25})
    assert load_policy(run, "last").module.actor.noise == 0.25


@pytest.fixture
def isolated_registry(monkeypatch):
    """Discards the methods that a test registers."""
    monkeypatch.setattr(registry, "_finetune_methods", dict(registry.FINETUNE))
    monkeypatch.setattr(registry, "_decorate_methods", dict(registry.DECORATE))


@pytest.mark.parametrize("adapter", ["ResidualAdapter", "ClippedSumAdapter", "ChunkAdapter", "TunedBaseAdapter"])
@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_each_public_algorithm_trains_on_each_public_adapter(algorithm, adapter, isolated_registry, tmp_path):
    register_method("custom", Method("", "", algorithm, ["none"], getattr(residual_adapters, adapter)))
    base, points = torch.nn.Linear(2, 2), np.float32([[0.1, 0.2]])
    sizes = {"steps": 16, "warmup": 8, "envs": 1, "utd": 1, "hidden": (8,), "batch_size": 8, "lora_rank": 0}
    run = decorate(
        base, method="custom", env="Reach-v0", out=tmp_path, eval_episodes=0, compile=False, lr=0.01, **sizes
    )
    assert run.summary["actor_updates"] == 8
    expected = base(torch.tensor(points)).clamp(-1, 1).detach().numpy()
    assert load_policy(run, "best", base=base)(points) == pytest.approx(expected, abs=1e-5)
    assert load_policy(run, "last", base=base)(points) != pytest.approx(expected, abs=1e-5)


def test_incompatible_backbone_is_refused_before_pretraining(quick, isolated_registry):
    register_method("custom", Method("", "", TD3, ["iql"]))
    with pytest.raises(InputError, match="actor_network_params"):
        finetune(**quick | {"method": "custom"})
    assert not quick["out"].exists()


def test_custom_metrics_become_numbers_and_cannot_replace_scores(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(SAC, "compute_metrics", lambda self: {"custom": torch.tensor(1.5)})
    assert read_metrics(finetune(**quick))[-1]["custom"] == "1.5"
    monkeypatch.setattr(SAC, "compute_metrics", lambda self: {"return": 123.0})
    with pytest.raises(InputError, match="built-in column 'return'"):
        finetune(**quick | {"out": tmp_path / "other"})


def test_method_defaults_apply_to_every_flag_and_must_exist(quick, isolated_registry):
    register_method("slow", FinetuneMethod("", "", {"iql": SAC}, {"critic_lr": 1e-5}))
    assert get_initial_lr(finetune(**quick | {"method": "slow"}), "critic") == 1e-5
    with pytest.raises(InputError, match="not fields of its config: critic_rate"):
        register_method("typo", FinetuneMethod("", "", {"iql": SAC}, {"critic_rate": 1}))


def test_study_sweeps_hyperparameters_and_shares_the_pretraining(tmp_path):
    (path := tmp_path / "study.toml").write_text(
        '[settings]\nenv = "Target-v0"\nhyperparameters = { noise_clip = 0.3, n_steps = 9 }\n'
        "[grid]\nhyperparameters.n_steps = [1, 3]\nhyperparameters.initial_reach = [0.5]\n"
    )
    pretraining, *jobs = plan_jobs(read_study(path), tmp_path)
    assert "hyperparameters" not in pretraining.settings
    assert {job.name: job.settings["hyperparameters"] for job in jobs} == {
        f"hyperparameters.initial_reach=0.5,hyperparameters.n_steps={n_steps}": {
            "noise_clip": 0.3,
            "n_steps": n_steps,
            "initial_reach": 0.5,
        }
        for n_steps in (1, 3)
    }
    path.write_text("[grid]\nhyperparameters.n_step = [1]\n")
    with pytest.raises(InputError, match="no hyperparameter 'n_step'"):
        read_study(path)
