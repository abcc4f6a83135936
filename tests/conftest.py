import os
from pathlib import Path

import pytest
import torch
from toys import collect_rollout, write_hdf5

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, and is read when Ray is imported
torch.set_num_threads(1)  # the test networks are too small to benefit from threads


def pytest_addoption(parser):
    parser.addoption("--record-traces", action="store_true", help="Rewrite parameter_traces.json. Use one process.")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def isolate_user_data_directory(tmp_path_factory):
    """Redirect the record of trusted code away from the user's data directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user_data")))
        yield


@pytest.fixture
def shared():
    """The directory of shared datasets. Skips the test if it does not exist."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs ../shared")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def target_data(tmp_path_factory):
    return write_hdf5(tmp_path_factory.mktemp("data") / "target.hdf5", **collect_rollout())


@pytest.fixture
def quick(target_data, tmp_path):
    """Keyword arguments for a `finetune` run that takes about a second."""
    return {
        "dataset": target_data,
        "env": "Target-v0",
        "out": tmp_path / "run",
        "pretrain_steps": 8,
        "steps": 12,
        "method": "suf",
        "critic_utd": 2,
        "hidden": (16,),
        "batch_size": 16,
        "eval_every": 6,
        "eval_episodes": 2,
        "compile": False,
        "progress": False,
        "device": "cpu",
        "precision": "fp32",
    }


@pytest.fixture
def without_inductor(monkeypatch):
    """Skip Inductor's slow code generation. Updates are still traced, rewritten and verified."""
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda module, *args, **kwargs: module)


@pytest.fixture(params=["graph", pytest.param("inductor", marks=pytest.mark.slow)])
def either_backend(request):
    """Run the test on the traced graph and, as a slow test, with Inductor."""
    if request.param == "graph":
        request.getfixturevalue("without_inductor")
