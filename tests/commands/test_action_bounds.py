"""Action bounds inferred from a dataset widen to the environment's; explicit bounds do not."""

import logging

import numpy as np
import pytest
import torch
from entry_toys import DECORATE, FINETUNE, STATES, build_log, build_observation

from torchrl_suf import decorate, finetune, load_policy, resume
from torchrl_suf.core.storage import load_state
from torchrl_suf.errors import InputError

PRETRAINING = FINETUNE | {"pretrain_steps": 10, "actor_lr": 1e-2, "seed": 3}
ONLINE = FINETUNE | {"env": "Plant-v0", "steps": 0, "eval_episodes": 1}
OBSERVATIONS = build_observation(STATES)


def get_action_range(run):
    return load_policy(run).module.scaling.to_env_action(torch.tensor([[-1.0, -1], [1, 1]])).numpy()


@pytest.mark.parametrize(
    ("action_limit", "bounds", "env_kwargs", "expected", "is_repeated"),
    [
        (0.1, {}, {}, (-1, 1), True),
        (0.1, {"action_low": [-0.3]}, {}, (-0.3, 1), True),
        (0.1, {"action_high": [0.3]}, {}, (-1, 0.3), True),
        (0.1, {"action_low": [-0.3], "action_high": [0.2]}, {}, (-0.3, 0.2), False),
        (0.1, {}, {"low": -0.05}, (-0.05, 1), True),
        (0.1, {}, {"high": np.inf}, (-1, 0.2), True),
        (0.98, {}, {}, (-0.98, 0.98), False),
    ],
)
@pytest.mark.slow
def test_only_inferred_bounds_widen(action_limit, bounds, env_kwargs, expected, is_repeated, tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchrl_suf")
    offline = finetune(build_log(action_limit=action_limit), out=tmp_path / "offline", **bounds, **PRETRAINING)
    run = finetune(pretrained=offline, out=tmp_path / "online", env_kwargs=env_kwargs, **ONLINE)
    assert get_action_range(resume(run)) == pytest.approx(np.transpose([expected] * 2))
    assert ("are repeated" in caplog.text) == is_repeated


@pytest.mark.parametrize("dataset", [(), build_log(seed=2)], ids=["stored", "other"])
def test_widened_pretraining_equals_one_with_explicit_bounds(dataset, tmp_path):
    log = build_log(action_limit=0.1)
    expected = finetune(log, out=tmp_path / "expected", action_low=[-1], action_high=[1], **PRETRAINING)
    offline = finetune(log, out=tmp_path / "offline", **PRETRAINING)
    run = finetune(dataset, pretrained=offline, out=tmp_path / "online", **ONLINE)
    torch.testing.assert_close(load_state(run.pretraining), load_state(expected.pretraining), rtol=0, atol=0)
    assert load_policy(run)(OBSERVATIONS) == pytest.approx(load_policy(expected)(OBSERVATIONS), abs=1e-6)


def test_a_missing_dataset_can_be_replaced_only_by_a_copy(tmp_path):
    log = build_log(action_limit=0.1)
    offline = finetune(log, out=tmp_path / "offline", **PRETRAINING)
    offline.dataset.unlink()
    with pytest.raises(InputError, match="pre-trained again on its own dataset"):
        finetune(build_log(seed=2), pretrained=offline, out=tmp_path / "online", **ONLINE)
    assert get_action_range(finetune(log, pretrained=offline, out=tmp_path / "online", **ONLINE)).max() == 1


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_tuned_base_starts_unchanged_and_can_exceed_the_dataset_range(lora_rank, tmp_path):
    base = finetune(build_log(action_limit=0.01), out=tmp_path / "base", **PRETRAINING)
    run = decorate(base, method="sac-lora", lora_rank=lora_rank, env="Plant-v0", out=tmp_path / "run", **DECORATE)
    assert load_policy(run, "best")(OBSERVATIONS) == pytest.approx(load_policy(base)(OBSERVATIONS), abs=1e-6)
    assert np.abs(load_policy(run, "last")(OBSERVATIONS)).max() > 0.02
