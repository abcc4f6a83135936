"""The study files in `trainers/`."""

import json
from pathlib import Path

import gymnasium
import pytest
from paths import ROOT

from torchrl_suf import decorate, imitate
from torchrl_suf.commands.finetune_task import apply_defaults
from torchrl_suf.config.settings import FinetuneSettings
from torchrl_suf.sweeps.grid import read_study

TRAINERS = ROOT / "trainers"
D4RL_SIZES = {"halfcheetah": (17, 6), "hopper": (11, 3), "walker2d": (17, 6), "ant": (111, 8)}


@pytest.mark.parametrize("path", sorted(TRAINERS.glob("*.toml")), ids=lambda path: path.name)
def test_study_is_valid_and_states_its_cost(path):
    study = read_study(path)
    run_count_text = "# 1 run," if len(study.runs) == 1 else f"{len(study.runs):,} runs"
    assert run_count_text in path.read_text() and "core-hours" in path.read_text()
    for settings in study.runs.values() if study.command == "finetune" else ():
        apply_defaults(FinetuneSettings(**settings, out=Path()), None)


@pytest.mark.filterwarnings("ignore:.*Ant-v4 is out of date")
def test_locomotion_spaces_match_d4rl():
    tasks = {
        (Path(run["dataset"][0]).name.split("_")[0], run["env"], json.dumps(run.get("env_kwargs", {})))
        for path in TRAINERS.glob("suf_*.toml")
        for run in read_study(path).runs.values()
        if run.get("dataset")
    }
    assert {robot for robot, *_ in tasks} == D4RL_SIZES.keys()
    for robot, name, kwargs in tasks:
        env = gymnasium.make(name, **json.loads(kwargs))
        assert (*env.observation_space.shape, *env.action_space.shape) == D4RL_SIZES[robot]
        env.reset(seed=0)
        for _ in range(30):  # enough steps for ground contact
            assert not env.step(0 * env.action_space.high)[0][27:].any()


@pytest.mark.slow
def test_door_studies_run_on_human_demonstrations(shared, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(shared / "data/formats/minari"))
    monkeypatch.chdir(tmp_path)
    fast_settings = {"batch_size": 8, "eval_episodes": 1, "compile": False}
    bases = read_study(TRAINERS / "adroit_bases.toml")
    imitate(**bases.runs["task=door-bet"] | fast_settings, steps=2, out=bases.out / "task=door-bet")
    settings = read_study(TRAINERS / "adroit_demonstrations.toml").runs["method=rlpd,seed=1,task=door"]
    run = decorate(**settings | fast_settings | {"decisions": 72}, warmup=64, envs=2, out="tuned")
    assert run.summary["critic_updates"] == 2
