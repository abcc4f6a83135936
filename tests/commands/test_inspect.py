import json

import h5py
import layouts
import numpy as np
import pytest
from matplotlib.image import imread
from toys import collect_rollout

from torchrl_suf import collect, inspect
from torchrl_suf.cli import main
from torchrl_suf.errors import InputError


def test_inspect_reports_statistics_and_writes_the_plot(tmp_path, capsys):
    episodes = layouts.make_random_episodes(0)
    command = ["inspect", str(layouts.write_csv_log(tmp_path, episodes))]
    assert main([*command, "--json", "--plot", str(tmp_path / "log.png")]) == 0
    report, columns = json.loads(capsys.readouterr().out), layouts.flatten_episodes(episodes)
    truncated_count = int(columns["timeouts"].sum())
    expected = {
        "transitions": len(columns["step"]) - truncated_count,
        "episodes": 12,
        "terminated": 12 - truncated_count,
        "truncated": truncated_count,
        "mean_return": columns["rewards"][~columns["timeouts"]].sum() / 12,
        "max_return": max(e.rewards[: None if e.terminates else -1].sum() for e in episodes),
        "min_length": 1,
    }
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert report["action_max"] == columns["actions"][~columns["timeouts"]].max(0).tolist()
    assert imread(tmp_path / "log.png").std() > 0.05
    assert main(command) == 0
    assert "episodes            12\n" in capsys.readouterr().out
    with pytest.raises(InputError, match="never overwritten"):
        inspect(command[1], plot=tmp_path / "log.png")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({}, None),
        ({"actions": lambda a: a[:, :, None] * [1, 1]}, "actions have shape [1, 2], but the environment's have [1]"),
        ({"actions": lambda a: 50 * a}, "action 0 ranges from"),
        (
            {"observations": lambda o: o[:, ::-1], "next_observations": lambda o: o[:, ::-1]},
            "observation 0 ranges from",
        ),
        ({"observations": lambda o: o / 100, "next_observations": lambda o: o / 100}, "observation 0 starts from"),
        (
            {"timeouts": np.zeros_like, "observations": np.zeros_like, "next_observations": np.zeros_like},
            "an episode has 600 steps, past the time limit of 200",
        ),
    ],
)
def test_inspect_reports_mismatches_with_the_environment(changes, problem):
    columns = collect_rollout("Pendulum-v1", 600)
    changed = {name: change(columns[name]) for name, change in changes.items()}
    report = inspect(columns | changed, env="Pendulum-v1")
    assert report["agrees"] == (problem is None)
    assert problem is None or any(problem in message for message in report["problems"])


def test_inspect_detects_a_changed_reward_function(tmp_path):
    directory = collect("random", env="Pendulum-v1", episodes=4, out=tmp_path / "data")
    assert inspect(directory, env="Pendulum-v1")["agrees"]
    with h5py.File(directory / "data/main_data.hdf5", "a") as file:
        file["episode_0/rewards"][:] *= -1
    (problem,) = inspect(directory, env="Pendulum-v1")["problems"]
    assert problem.startswith("replayed from its seed, step 0 has the reward -")
