"""The loggers record metrics and no secrets. W&B runs offline, in a subprocess, because it has global state."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

from torchrl_suf.runs.directory import Run
from torchrl_suf.runs.loggers import open_logger

PROGRAM = """
import json, sys
from pathlib import Path
import wandb
from torchrl_suf.runs.directory import Run
from torchrl_suf.runs.loggers import open_logger

run, ids = Run(Path("env_kwargs=_token_SECRET_,seed=0")), []
settings = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}
user_run = wandb.init(dir="user", settings=settings)
for step in range(2):
    with open_logger("wandb", run) as logger:
        print("SECRET"), print("SECRET", file=sys.stderr)
        logger.log_scalar("online/return", 1.0, step=step)
        ids.append(logger.experiment.id)
assert wandb.run is user_run
user_run.log({"user/loss": 1})  # which raises if it is finished
user_run.finish()
Path("ids.json").write_text(json.dumps([user_run.id, *ids]))
"""


@pytest.mark.skipif(find_spec("wandb") is None, reason="needs the wandb extra")
@pytest.mark.parametrize("sweep_variables", [{}, {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}])
def test_wandb_resumes_a_separate_run_and_records_no_secret(sweep_variables, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SAVE_CODE": "true"}
    environment |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    command = [sys.executable, "train.py", "--env-kwargs", '{"token": "SECRET"}']
    subprocess.run(command, cwd=tmp_path, env=environment | sweep_variables, check=True, timeout=200)
    user_id, first_id, second_id = json.loads((tmp_path / "ids.json").read_text())
    assert user_id != first_id == second_id
    (user_record,) = tmp_path.glob("user/wandb/offline-run-*/*.wandb")
    assert b"user/loss" in user_record.read_bytes() and b"online/step" not in user_record.read_bytes()
    records = list(tmp_path.glob("env_kwargs*/logs/wandb/offline-run-*/*.wandb"))
    uploads = [path for record in records for path in (record.parent / "files").rglob("*") if path.is_file()]
    assert records and all(b"online/step" in record.read_bytes() for record in records)
    assert not [path for path in records + uploads if b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize("prefix", ["run", "offline-run"])
def test_wandb_resumes_a_run_of_release_0_1_0(prefix, tmp_path, monkeypatch):
    wandb = MagicMock(__spec__=MagicMock())
    wandb.init.side_effect = lambda **options: MagicMock(id=options["id"])
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr("torchrl.record.loggers.wandb._has_wandb", True)
    for name in (f"{prefix}-20260101_120000-earlier", f"{prefix}-20260102_120000-my-run-1", "latest-run"):
        (tmp_path / "logs/wandb" / name).mkdir(parents=True)
    for _ in range(2):
        with open_logger("wandb", Run(tmp_path)):
            assert {"id": "my-run-1", "resume": "allow"}.items() <= wandb.init.call_args.kwargs.items()


def test_tensorboard_records_no_secret(tmp_path):
    run = Run(tmp_path / "env_kwargs=_token_SECRET_,seed=0")
    with open_logger("tensorboard", run) as logger:
        logger.log_scalar("online/return", 1.0, step=0)
    (events,) = run.path.glob("logs/env_kwargs,seed=0/events*")
    assert b"SECRET" not in events.read_bytes()
