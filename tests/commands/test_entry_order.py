"""The key order of a Dict observation changes no result, and format-1 runs keep their stored order."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from entry_toys import DECORATE, FINETUNE, IMITATE, STATES, build_log, build_observation
from paths import TESTS

from torchrl_suf import collect, decorate, export, finetune, imitate, load_dataset, load_policy, resume

STORED = TESTS / "format_1/handover"
EXPECTED = {name: np.array(values) for name, values in json.loads((STORED / "expected.json").read_text()).items()}
UNITS = [1e-3, 1, 300, 1]  # of the stored runs, whose order is tank/level, tank/heat, flow
ENV = {"env": "Plant-v0", "env_kwargs": {"units": UNITS}}
OBSERVATIONS = build_observation(STATES, UNITS)


@pytest.fixture(scope="module")
def stored_runs(tmp_path_factory):
    directory = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "project")
    return {command: resume(directory / f"{command}_interrupted") for command in ("finetune", "imitate")}


def compute_actions(run):
    return load_policy(run, "last")(OBSERVATIONS)


@pytest.mark.parametrize(("train", "settings"), [(finetune, FINETUNE | {"pretrain_steps": 4}), (imitate, IMITATE)])
def test_permuting_the_keys_changes_no_action(train, settings, tmp_path):
    runs = [train(build_log(UNITS, seed), out=tmp_path / str(seed), **settings) for seed in (None, 3, 5)]
    for run in runs[1:]:
        np.testing.assert_array_equal(compute_actions(resume(run)), compute_actions(runs[0]))


@pytest.mark.parametrize("command", ["finetune", "imitate"])
def test_an_interrupted_run_resumes_with_its_stored_order_and_scaling(command, stored_runs):
    """The expected values are those of 0.1.0's resume."""
    assert compute_actions(stored_runs[command]) == pytest.approx(EXPECTED[command], abs=1e-4)


@pytest.mark.parametrize("dataset", [(), build_log(UNITS, order_seed=3, seed=2)], ids=["stored", "other"])
def test_pretrained_reads_entries_by_name(dataset, stored_runs, tmp_path):
    settings = {"steps": 5, "warmup_steps": 100, "method": "constrained", "eval_episodes": 1}
    run = finetune(
        dataset, pretrained=stored_runs["finetune"], out=tmp_path, **ENV, **settings, **FINETUNE | {"hidden": None}
    )
    assert compute_actions(resume(run, steps=10)) == pytest.approx(EXPECTED["finetune"], abs=1e-4)
    magnitudes = load_dataset(run)["observation"].abs().amax(0).numpy()
    assert magnitudes == pytest.approx([1, 1, 300, 1e-3], rel=0.5)


@pytest.mark.parametrize("method", ["auto", "sac-lora"])
@pytest.mark.parametrize("command", ["finetune", "imitate"])
@pytest.mark.slow
def test_a_base_reads_entries_by_name_also_when_exported(command, method, stored_runs, tmp_path):
    run = decorate(stored_runs[command], method=method, out=tmp_path, **ENV, **DECORATE | {"steps": 0})
    assert load_policy(run)(OBSERVATIONS) == pytest.approx(EXPECTED[command], abs=1e-4)
    if command == "finetune":
        inputs = {"flow": OBSERVATIONS["flow"]} | {f"tank/{key}": part for key, part in OBSERVATIONS["tank"].items()}
        (actions,) = onnxruntime.InferenceSession(export(run) / "policy.onnx").run(["action"], inputs)
        assert actions == pytest.approx(EXPECTED[command], abs=1e-4)


def test_collect_reads_entries_by_name(stored_runs, tmp_path):
    transitions = load_dataset(collect(stored_runs["imitate"], episodes=2, out=tmp_path / "episodes", **ENV))
    expected = load_policy(stored_runs["imitate"])(transitions["observation"].to_dict())
    assert transitions["action"].numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_stored_tuned_base_loads_with_its_training_key_order():
    assert compute_actions(STORED / "tuned") == pytest.approx(EXPECTED["tuned"], abs=1e-5)


def test_stored_tuned_base_resumes_with_its_training_key_order(tmp_path):
    run = resume(shutil.copytree(STORED / "tuned", tmp_path / "run"), steps=128)
    assert compute_actions(run) == pytest.approx(EXPECTED["tuned_resumed"], abs=1e-4)
