"""Rejection of oversized inputs before allocation, and memory mapping of large datasets."""

import io
import json
import os
import subprocess
import sys
import zipfile

import h5py
import layouts
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from outcomes import serialize_run_state
from paths import ROOT, TESTS

from torchrl_suf import finetune, imitate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA and /proc require Linux")

# Limits further allocations to sys.argv[1] MiB. Memory-mapped files do not count toward RLIMIT_DATA.
MEMORY_LIMIT_PRELUDE = """
import json, re, resource, sys
import torch, torchrl_suf.commands.finetune, torchrl_suf.commands.imitate, toys
from torchrl_suf import *
from torchrl_suf.errors import InputError
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + int(sys.argv[1]) * 2**20,) * 2)
"""


def run_with_memory_limit(megabytes, code, *arguments):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (TESTS, ROOT))),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-c", MEMORY_LIMIT_PRELUDE + code, str(megabytes), *map(str, arguments)]
    return subprocess.check_output(command, env=environment, text=True, timeout=280)


def write_malicious_files(directory):
    def write_hdf5(name, modify):
        with h5py.File(directory / name, "w") as file:
            file.update({"actions": np.zeros((2, 1)), "terminals": np.zeros(2)})
            modify(file)
        return directory / name

    def write_minari(name, modify):
        (directory / name).mkdir()
        layouts.write_minari_hdf5(directory / name, layouts.make_random_episodes(0))
        path = directory / name / "data/metadata.json"
        path.write_text(modify(json.loads(path.read_text())))
        return directory / name

    def write_npz(name, shape, content):
        np.lib.format.write_array_header_1_0(
            header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
        )
        np.savez(directory / name, action=np.zeros(2), done=np.zeros(2))
        with (
            zipfile.ZipFile(directory / name, "a", zipfile.ZIP_DEFLATED) as archive,
            archive.open("obs.npy", "w") as file,
        ):
            file.writelines([header.getvalue(), *content])
        return directory / name

    def write_text(name, content):
        (directory / name).write_text(content)
        return directory / name

    def write_workbook(name):
        with (
            zipfile.ZipFile(directory / name, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open("a.xml", "w") as file,
        ):
            file.writelines([bytes(2**24)] * 32)
        return directory / name

    def write_arrow_stream(name, compression):
        (directory / name).mkdir()
        (directory / name / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
        nulls = pa.ListArray.from_arrays([0, 10**9], pa.Array.from_buffers(pa.null(), 10**9, [None]))
        table = pa.table({"obs": nulls, "acts": nulls, "terminal": [True]})
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(str(directory / name / "data.arrow"), table.schema, options=options) as writer:
            writer.write_table(table)
        return directory / name

    huge_space = json.dumps({"type": "Box", "dtype": "float32", "shape": [10**11], "low": 0, "high": 1})
    zeros = pa.chunked_array([pa.array(np.zeros(10**6, np.float32))] * 40)
    pq.write_table(pa.table({"obs": zeros, "action": zeros, "done": zeros}), directory / "zeros.parquet")
    return {
        write_hdf5(
            "rows.h5", lambda file: file.create_dataset("observations", (10**11, 17), "f4", chunks=True)
        ): "200 to 1",
        write_hdf5(
            "wide.h5", lambda file: file.create_dataset("observations", (2, 10**7), "f4", chunks=True)
        ): "elements per row",
        write_hdf5("deep.h5", lambda file: file.create_group("observations" + "/a" * 3000)): "levels of nesting",
        write_hdf5("loop.h5", lambda file: file.update({"observations/a": file})): "linked twice",
        write_hdf5(
            "link.h5", lambda file: file.update(observations=h5py.ExternalLink("rows.h5", "actions"))
        ): "is a link",
        write_hdf5(
            "outside.h5", lambda file: file.create_dataset("observations", (2,), "f4", external="other.bin")
        ): "another file",
        write_minari("space", lambda metadata: json.dumps(metadata | {"action_space": huge_space})): "elements per row",
        write_minari("steps", lambda metadata: json.dumps(metadata | {"total_steps": 10**12})): "200 to 1",
        write_minari("nested", lambda metadata: "[" * 10**6): "RecursionError",
        write_npz("header.npz", (10**12,), [b""]): "declares the shape",
        write_npz("bomb.npz", (2**27,), [bytes(2**24)] * 32): "200 to 1",
        directory / "zeros.parquet": "200 to 1",
        write_workbook("bomb.xlsx"): "200 to 1",
        write_arrow_stream("compressed", "zstd"): "is compressed",
        write_arrow_stream("nulls", None): "200 to 1",
        write_text("line.csv", "obs," * 10**7): "characters in line 1",
        write_text("columns.csv", "a," * 10**5): "columns",
        write_text("blank.csv", ",".join(f"obs_{i}" for i in range(5000)) + ",action,done" + "\n" * 10**7): "no rows",
    }


def test_oversized_inputs_are_rejected_within_memory_limit(tmp_path, target_data):
    files = write_malicious_files(tmp_path)
    settings = [{"steps": 10**12}, {"hidden": [10**6]}, {"envs": 10**6}, {"batch_size": 10**10}, {"critic_utd": 1e12}]
    code = """
calls = [lambda path=path: load_dataset(path) for path in sys.argv[4:]]
calls += [lambda s=s: finetune(sys.argv[3], env="Target-v0", out="unused", **s) for s in json.loads(sys.argv[2])]
for call in calls:
    try:
        call()
    except InputError as error:
        print(error)
"""
    messages = run_with_memory_limit(1024, code, json.dumps(settings), target_data, *files).splitlines()
    for message, expected in zip(
        messages, [*files.values(), *(f"{next(iter(s))} must be" for s in settings)], strict=True
    ):
        assert expected in message


def test_memory_mapped_data_gives_identical_runs(quick, tmp_path, monkeypatch):
    def run_finetune_and_imitate(name):
        imitate_kwargs = {key: quick[key] for key in ("env", "steps", "eval_episodes", "compile", "progress")}
        finetuned = finetune(**quick | {"out": tmp_path / name / "a"})
        return serialize_run_state(finetuned), serialize_run_state(
            imitate(quick["dataset"], out=tmp_path / name / "b", **imitate_kwargs)
        )

    in_memory = run_finetune_and_imitate("memory")
    monkeypatch.setattr("torchrl_suf.data.memory.CHUNK_BYTES", 400)
    monkeypatch.setattr("torchrl_suf.data.memory.MAX_BYTES_IN_MEMORY", 16)
    assert run_finetune_and_imitate("mapped") == in_memory


@pytest.mark.slow
def test_finetune_handles_data_larger_than_available_memory(tmp_path):
    """A run holds four observation arrays of 1.1 GB each, under a memory limit of 0.6 GB."""
    rows, block = 1_100_000, np.random.default_rng(0).random((10_000, 256), np.float32)
    with h5py.File(tmp_path / "large.h5", "w") as file:
        file.update(
            {"actions": np.resize(block, (rows, 2)), "rewards": np.ones(rows), "episode": np.arange(rows) // 100}
        )
        observations = file.create_dataset("observations", (rows, 256), "f4")
        for start in range(0, rows, len(block)):
            observations[start : start + len(block)] = block
    code = "print(finetune(sys.argv[2], out=sys.argv[3], pretrain_steps=5, compile=False).summary['critic_updates'])"
    assert run_with_memory_limit(600, code, tmp_path / "large.h5", tmp_path / "run").split()[-1] == "5"
