"""Runs and studies continue after the directory that holds them and their datasets has moved."""

import shutil
from pathlib import Path

import pytest
from entry_toys import DECORATE, FINETUNE, IMITATE
from paths import TESTS
from toys import collect_rollout, write_hdf5

from torchrl_suf import decorate, finetune, imitate, report, resume, sweep
from torchrl_suf.errors import InputError
from torchrl_suf.runs.directory import Run

ONLINE = FINETUNE | {"env": "Target-v0", "steps": 5, "eval_episodes": 0}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/data").mkdir(parents=True)
    for row_count in (20, 30):
        write_hdf5(tmp_path / f"project/data/{row_count}.hdf5", **collect_rollout(steps=row_count))
    return tmp_path / "project"


def train_run(command, project):
    dataset, settings = sorted(project.glob("data/*")), {"out": project / "runs/first"}
    if command == "finetune":
        return finetune(dataset, pretrain_steps=2, **settings, **ONLINE)
    if command == "imitate":
        return imitate(dataset, **settings, **IMITATE)
    base = imitate(dataset, out=project / "base", **IMITATE)
    return decorate(base, dataset, method="rlpd", env="Target-v0", **settings, **DECORATE | {"steps": 16})


@pytest.mark.parametrize(("command", "steps"), [("finetune", 10), ("imitate", None), ("decorate", 32)])
def test_a_moved_run_resumes(command, steps, project, tmp_path):
    train_run(command, project)
    run = resume(project.rename(tmp_path / "moved") / "runs/first", steps=steps)
    assert run.summary["env_steps"] == (steps or 0)


def test_only_a_dataset_with_the_stored_checksum_is_accepted(project, tmp_path):
    train_run("finetune", project)
    moved = project.rename(tmp_path / "moved")
    (moved / "runs/data").mkdir()
    write_hdf5(moved / "runs/data/20.hdf5", **collect_rollout(steps=20, unit=2))  # nearer to the run than the true one
    run = finetune(pretrained=moved / "runs/first", out=tmp_path / "second", **ONLINE)
    assert run.read_config().settings.dataset == (str(moved / "data/20.hdf5"), str(moved / "data/30.hdf5"))
    (moved / "data/20.hdf5").unlink()
    with pytest.raises(InputError, match=r"checksum of .*runs/data/20\.hdf5"):
        finetune(pretrained=moved / "runs/first", out=tmp_path / "third", **ONLINE)
    (moved / "data/30.hdf5").unlink()
    with pytest.raises(InputError, match=r"project/data/30\.hdf5 does not exist"):
        resume(moved / "runs/first")


@pytest.mark.slow
def test_moved_format_1_study_can_be_extended_and_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / "format_1/study", tmp_path / "moved"))
    checkpoints = {path: path.read_bytes() for path in Path().rglob("checkpoint.safetensors")}
    result = sweep("study.toml", workers=1)
    assert (len(result.finished), result.failed) == (2, {})
    assert {path: path.read_bytes() for path in Path().rglob("checkpoint.safetensors")} == checkpoints

    study = Path("study.toml")
    study.write_text(study.read_text().replace("steps = 12", "steps = 14"))
    result = sweep(study, workers=1)
    assert result.failed == {}
    assert [Run(path).summary["env_steps"] for path in result.finished] == [14, 14]
    page = report("runs", out="report").read_text()
    assert "suf" in page and "constrained" in page
