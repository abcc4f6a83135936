import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from paths import ROOT
from residual_toys import biased_reach
from toys import collect_rollout, write_hdf5

from torchrl_suf import decorate

SCRIPTS = ROOT / "envs"


def test_sb3_script_stores_executed_residuals():
    model = runpy.run_path(str(SCRIPTS / "sb3_residual.py"))["main"](steps=120, episodes=1)
    is_masked = (model.replay_buffer.actions == 0).ravel()
    assert 8 <= is_masked[:30].sum() <= 23 and not is_masked[30:].any()


@pytest.mark.slow
def test_collector_workers_follow_the_exploration_schedule():
    output = subprocess.check_output(
        [sys.executable, SCRIPTS / "parallel_collection.py", "--frames", "2400"], text=True
    )
    fractions = [float(word.rstrip("%,")) / 100 for word in output.split() if "%" in word]
    # Within a batch, one worker may run before the other.
    assert fractions == pytest.approx(np.repeat([0.125, 0.375, 0.625, 0.875], 2), abs=0.15)


@pytest.mark.slow
def test_push_cube_script_prints_base_success(tmp_path, capsys):
    pytest.importorskip("mani_skill")
    runpy.run_path(str(SCRIPTS / "maniskill_push_cube.py"))["main"](tmp_path / "run", steps=64)
    assert "'base': 0." in capsys.readouterr().out


@pytest.mark.slow
def test_auto_study_script_prints_score_and_ncd(tmp_path, capsys, without_inductor):
    data = write_hdf5(tmp_path / "data.hdf5", **collect_rollout("Hopper-v5", 300))
    runpy.run_path(str(SCRIPTS.parent / "trainers/auto_study.py"))["main"](
        data, "Hopper-v5", tmp_path / "run", 0, 10, 200
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    score = 100 * (summary["initial_return"] + 20.272305) / (3234.3 + 20.272305)
    assert f"last five {score:.1f}\nNCD 0.000" in capsys.readouterr().out  # the actor has had no update yet


def test_decorate_table_script_prints_evaluations_and_windows(tmp_path, capsys):
    def compute_optimal_action(observation):
        return (-2 * observation).clip(-1, 1)

    settings = {"env": "residual_toys:Reach-v0", "steps": 200, "eval_episodes": 16, "compile": False, "progress": False}
    runs = [decorate(base, out=tmp_path / base.__name__, **settings) for base in (compute_optimal_action, biased_reach)]
    runpy.run_path(str(SCRIPTS.parent / "trainers/decorate_table.py"))["main"](runs, window=1)
    mean = f"{(1 + runs[1].summary['base_success']) / 2:.1%}"  # both runs end within the warm-up
    assert capsys.readouterr().out == f"lowest evaluation {mean}, lowest window 50.0%, early {mean}, final {mean}\n"
