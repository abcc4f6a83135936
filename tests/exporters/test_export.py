import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from residual_toys import chunked
from scipy.stats import iqr, ks_2samp
from torch import nn
from toys import collect_rollout

from torchrl_suf import collect, decorate, export, finetune, imitate, load_policy
from torchrl_suf.cli import main
from torchrl_suf.errors import InputError

CPU_SETTINGS = {"compile": False, "progress": False, "device": "cpu", "precision": "fp32", "eval_episodes": 0}
STATES = np.random.default_rng(0).normal(0, 3, (5, 3)).astype(np.float32)
ONNX_ONLY_SCRIPT = """
import importlib.util, json, sys, numpy, onnxruntime
assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("torchrl_suf")
inputs = {"observation": numpy.float32(json.loads(sys.argv[2]))}
print(onnxruntime.InferenceSession(sys.argv[1]).run(["action"], inputs)[0].tolist())
"""


def run_exported(directory, name, inputs):
    """Return the output of the ONNX model, after checking that the `torch.export` program matches it."""
    (action,) = onnxruntime.InferenceSession(directory / f"{name}.onnx").run(["action"], inputs)
    order = json.loads((directory / "export.json").read_text())[name]["inputs"]
    program = torch.export.load(directory / f"{name}.pt2").module()
    assert program(*(torch.as_tensor(inputs[key]) for key in order)).detach().numpy() == pytest.approx(action, abs=1e-4)
    return action


def decorate_and_export(base, tmp_path, **settings):
    sizes = {"steps": 128, "envs": 4, "warmup": 32, "hidden": (8,), "batch_size": 8}
    sizes |= {"lr": 1e-2, "utd": 0.125, "tau": 0.5}
    run = decorate(base, **{"env": "Drift-v0", "out": tmp_path / "run", "bound": 0.4} | sizes | CPU_SETTINGS | settings)
    return export(run, which="last", base=base), load_policy(run, "last", base=base)


def get_graph_names(directory):
    return {path.stem for path in directory.glob("*.onnx")}


class ChunkedModule(nn.Sequential):
    """Maps a history of two observations to a chunk of three actions."""

    def __init__(self):
        super().__init__(nn.Linear(6, 6))

    def forward(self, history):
        return super().forward(history.flatten(-2)).tanh().unflatten(-1, (3, 2)) + torch.tensor([1.0, 6])


def create_venv(directory, *packages):
    venv.create(directory, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": directory}))
    for package in packages:
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    return [directory / "bin/python", "-I"]


def test_onnx_policy_runs_in_a_venv_without_torch(quick, tmp_path):
    run = finetune(**quick | {"dataset": collect_rollout("Drift-v0", 50), "env": "Drift-v0", "method": "auto"})
    assert main(["export", str(run.path)]) == 0
    directory, expected = run.path / "export", load_policy(run)(STATES)
    python = create_venv(tmp_path / "deployed", np, onnxruntime)
    command = [*python, "-c", ONNX_ONLY_SCRIPT, directory / "policy.onnx", json.dumps(STATES.tolist())]
    assert np.array(json.loads(subprocess.check_output(command))) == pytest.approx(expected, abs=1e-5)
    assert run_exported(directory, "policy", {"observation": STATES[:1]}) == pytest.approx(expected[:1], abs=1e-5)
    for path in directory.iterdir():
        assert Path(torch.__file__).parent.parent.as_posix().encode() not in path.read_bytes()
        assert b"modules.py" not in path.read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        export(run)


def test_each_dict_entry_is_a_named_input(quick, tmp_path):
    data = collect("random", env="Target-v0", env_kwargs={"as_dict": True}, episodes=3, out=tmp_path / "data")
    run = finetune(**quick | {"dataset": data, "method": "pex", "warmup_steps": 2})
    x, y = STATES[:, :1], STATES[:, 1:2]
    expected = load_policy(run, "last")({"y": y, "inner": {"x": x}})
    assert run_exported(export(run, which="last"), "policy", {"y": y, "inner/x": x}) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("method", ["auto", "policy-decorator"])
def test_function_base_exports_only_the_residual(method, tmp_path):
    directory, policy = decorate_and_export(chunked, tmp_path, method=method, history=2)
    assert get_graph_names(directory) == {"residual"}
    chunk = chunked(np.stack([STATES, STATES], 1))
    base_action = chunk[:, 0] if method == "auto" else chunk
    actions = run_exported(directory, "residual", {"observation": STATES, "base_action": base_action}).reshape(5, -1, 2)
    assert abs(actions[:, 0] - chunk[:, 0]).max() > 0.01
    for step in range(actions.shape[1]):
        assert actions[:, step] == pytest.approx(policy(STATES), abs=1e-4)


@pytest.mark.parametrize(
    ("method", "graph_names"), [("policy-decorator", {"residual", "base", "policy"}), ("sac-lora", {"policy"})]
)
@pytest.mark.slow
def test_chunked_module_base_is_included_in_the_policy(method, graph_names, tmp_path):
    directory, policy = decorate_and_export(
        ChunkedModule(), tmp_path, method=method, history=2, **{"bound": 2} if method == "sac-lora" else {}
    )
    assert get_graph_names(directory) == graph_names
    for _ in range(3):
        policy(STATES[::-1])
    actions = run_exported(directory, "policy", {"observation": np.stack([STATES[::-1], STATES], 1)})
    assert actions == pytest.approx(np.stack([policy(STATES) for _ in range(3)], 1), abs=1e-4)


def test_untraceable_base_is_skipped_with_a_warning(tmp_path, caplog):
    class DataDependentModule(nn.Linear):
        def forward(self, observation):
            return super().forward(observation) * (1 if observation.sum().item() > -1e9 else 2)

    assert get_graph_names(decorate_and_export(DataDependentModule(3, 2), tmp_path)[0]) == {"residual"}
    assert "run it yourself" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "jsrl", "sac"])
def test_policy_with_a_cloned_or_absent_base_matches_eager(method, tmp_path):
    clone = imitate(
        collect_rollout("Drift-v0", 50), env="Drift-v0", steps=2, width=8, out=tmp_path / "clone", **CPU_SETTINGS
    )
    directory, policy = decorate_and_export(None if method == "sac" else clone, tmp_path, method=method)
    for step in range(12):
        inputs = {"observation": STATES} | ({"step": np.full(5, step, np.float32)} if method == "jsrl" else {})
        assert run_exported(directory, "policy", inputs) == pytest.approx(policy(STATES), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "history"), [("bet", 20), ("diffusion", 2)])
def test_stochastic_model_keeps_its_action_distribution(model, history, tmp_path):
    run = imitate(
        collect_rollout("Drift-v0", 50),
        env="Drift-v0",
        model=model,
        steps=2,
        width=8,
        out=tmp_path / "run",
        **CPU_SETTINGS,
    )
    directory, states = export(run), STATES[:1].repeat(1000, 0)
    assert json.loads((directory / "export.json").read_text())["policy"]["samples"]
    onnxruntime.set_seed(0)
    (actions,) = onnxruntime.InferenceSession(directory / "policy.onnx").run(
        None, {"observation": np.stack([states] * history, 1)}
    )
    first_actions, expected = actions.reshape(1000, -1, 2)[:, 0], load_policy(run)(states)
    assert first_actions.mean(0) == pytest.approx(expected.mean(0), abs=0.3 * expected.std(0).max().item())
    assert iqr(first_actions, axis=0) == pytest.approx(iqr(expected, axis=0), rel=0.4, abs=1e-4)
    assert ks_2samp(first_actions, expected).statistic.max() < 0.1  # a model that did not sample would have 0.5 or more
