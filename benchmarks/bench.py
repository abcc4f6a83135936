"""Benchmark `torchrl_suf` against other libraries, and print the median and range of each ratio. Needs an idle CPU."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import tyro
from harness import Benchmark, Case, Ratio
from workloads import write_d4rl_file, write_minari_file

HOPPER, PEN = "Hopper-v5", "gymnasium_robotics:AdroitHandPenSparse-v1"
PEERS_PYTHON = str(Path(__file__).resolve().parents[1] / ".peers" / "bin" / "python")


def build_case(function: str, **kwargs: object) -> Case:
    return Case(function, kwargs)


def build_peer_case(function: str, **kwargs: object) -> Case:
    return Case(function, kwargs, PEERS_PYTHON)


def _build_suf_workload(
    data_directory: Path, env: str, width: int, batch_size: int, steps: int
) -> tuple[Callable[..., Case], dict]:
    """Return a factory of SUF cases, and the keyword arguments that give another library the same workload."""
    dataset, sizes = write_d4rl_file(data_directory, env), {"env": env, "batch_size": batch_size}
    build_suf_case = partial(
        build_case, "suf_cases:time_finetune", dataset=dataset, method="suf", hidden=[width] * 2, steps=steps, **sizes
    )
    return build_suf_case, sizes | {"width": width}


def benchmark_finetune(data_directory: Path) -> Iterator[Benchmark]:
    build_suf_case, workload = _build_suf_workload(data_directory, HOPPER, 256, 256, steps=600)
    cases = {
        "ours": build_suf_case(),
        "SBX": build_peer_case("peer_cases:time_sbx_sac", **workload, steps=200),
        "ours in fp32": build_suf_case(precision="fp32", steps=400),
        "stock TorchRL": build_case("stock_torchrl:time_manual_loop", **workload, steps=24),
        "SB3": build_case("peer_cases:time_sb3_sac", **workload, steps=16),
    }
    targets = {"ours": (2.5, 4.5, 8), "ours in fp32": (1.5, 2.5, 4.5)}
    peers = ("SBX", "stock TorchRL", "SB3")
    ratios = [
        Ratio(peer, name, minimum) for name in targets for peer, minimum in zip(peers, targets[name], strict=True)
    ]
    yield Benchmark("finetune at 20 and 1/4, per environment step", "ms", cases, ratios)


def benchmark_auto(data_directory: Path) -> Iterator[Benchmark]:
    build_suf_case, _ = _build_suf_workload(data_directory, HOPPER, 256, 256, steps=400)
    cases = {"auto": build_suf_case(method="auto", steps=2000), "suf": build_suf_case()}
    yield Benchmark("finetune's default, per environment step", "ms", cases, [Ratio("suf", "auto", 4)], rounds=3)


def benchmark_update(data_directory: Path) -> Iterator[Benchmark]:
    workload = {"dataset": write_d4rl_file(data_directory, HOPPER), "env": HOPPER}
    cases = {
        "update": build_case("suf_cases:time_critic_update", **workload),
        "matmuls": build_case("suf_cases:time_critic_matmuls", **workload),
    }
    yield Benchmark("One critic update", "us", cases, [Ratio("update", "matmuls", at_most=1.5)], rounds=15)


def benchmark_pretrain(data_directory: Path) -> Iterator[Benchmark]:
    dataset = write_d4rl_file(data_directory, HOPPER)
    for backbone, updates in {"iql": 3000, "td3bc": 3000, "cql": 400}.items():
        workload = {"dataset": dataset, "backbone": backbone}
        cases = {
            "ours": build_case("suf_cases:time_pretrain", **workload, env=HOPPER, updates=updates),
            "d3rlpy": build_peer_case("peer_cases:time_d3rlpy_fit", **workload, updates=updates // 8),
        }
        yield Benchmark(f"Pre-training {backbone}, per update", "ms", cases, [Ratio("d3rlpy", "ours", 5)], rounds=3)


def benchmark_hook(data_directory: Path) -> Iterator[Benchmark]:
    build_hook_case = partial(build_case, "stock_torchrl:time_update_ratio_hook", env=HOPPER, width=256, batch_size=256)
    cases = {"compiled": build_hook_case(steps=120, compile=True), "eager": build_hook_case(steps=24, compile=False)}
    title = "UpdateRatioHook on a stock loss and networks, per environment step"
    yield Benchmark(title, "ms", cases, [Ratio("eager", "compiled", 2.5)])


def benchmark_decorate(data_directory: Path, envs: int = 16) -> Iterator[Benchmark]:
    workload = {"env": PEN, "envs": envs}
    cases = {
        "ours": build_case("suf_cases:time_decorate", **workload, method="policy-decorator", steps=3200),
        "SB3": build_case("peer_cases:time_sb3_residual", **workload, steps=320),
        "auto": build_case("suf_cases:time_decorate", **workload, method="auto", steps=3200),
    }
    yield Benchmark(f"decorate with --envs {envs}, per step", "ms", cases, [Ratio("SB3", "ours", 3)], rounds=3)


def benchmark_residual(data_directory: Path) -> Iterator[Benchmark]:
    for library, limit in {"gymnasium": 1.1, "vector": 1.1, "torchrl": 1.25}.items():
        step = partial(build_case, "suf_cases:time_env_step", env=PEN, library=library)
        cases = {"with the residual": step(residual=True), "without": step(residual=False)}
        yield Benchmark(f"A step of Adroit: {library}", "us", cases, [Ratio(*cases, at_most=limit)], rounds=25)


def benchmark_policy(data_directory: Path) -> Iterator[Benchmark]:
    cases = {
        "ours": build_case(
            "suf_cases:time_policy_call",
            dataset=write_d4rl_file(data_directory, HOPPER),
            env=HOPPER,
            policy_type="finetune",
            call_count=2000,
        ),
        "SB3": build_case("peer_cases:time_sb3_predict", env=HOPPER),
    }
    yield Benchmark("load_policy, one observation", "us", cases, [Ratio("SB3", "ours", 3)], rounds=15)


def benchmark_dataset(data_directory: Path) -> Iterator[Benchmark]:
    for layout, write, row_count in [
        ("D4RL", write_d4rl_file, 10**6),
        ("D4RL", write_d4rl_file, 10**7),
        ("Minari", write_minari_file, 10**6),
    ]:
        title = f"load_dataset, {row_count:,} rows of {layout}"
        build_read_case = partial(build_case, path=write(data_directory, HOPPER, row_count))
        times = {
            "ours": build_read_case("suf_cases:time_load_dataset"),
            "h5py": build_read_case("peer_cases:time_h5py_read"),
        }
        yield Benchmark(title, "ms", times, [Ratio(*times, at_most=2)])
        sizes = {
            "peak": build_read_case("suf_cases:measure_load_dataset_memory"),
            "arrays": build_read_case("suf_cases:measure_dataset_bytes"),
        }
        yield Benchmark(title, "MB", sizes, [Ratio(*sizes, at_most=1.5)], rounds=1)


def benchmark_launch(data_directory: Path) -> Iterator[Benchmark]:
    """Time the shortest run in which every update of both phases compiles."""
    inputs = ["--dataset", write_d4rl_file(data_directory, HOPPER), "--env", HOPPER]
    arguments = ["finetune", *inputs, "--pretrain-steps", "8", "--steps", "12", "--method", "suf"]
    run = partial(build_case, "suf_cases:time_launch", arguments=[*arguments, "--out", "run"])
    cases = {"--help": run(arguments=["--help"]), "warm cache": run(), "cold cache": run(cold=True)}
    yield Benchmark("Launch", "s", cases, at_most={"--help": 0.5, "warm cache": 20, "cold cache": 90}, rounds=1)


def benchmark_sizes(data_directory: Path) -> Iterator[Benchmark]:
    for env, width, batch_size, steps in [
        ("Pendulum-v1", 64, 64, 1600),
        ("HalfCheetah-v5", 128, 1024, 320),
        ("Humanoid-v4", 256, 256, 320),
        ("Ant-v5", 1024, 512, 32),
    ]:
        build_suf_case, workload = _build_suf_workload(data_directory, env, width, batch_size, steps)
        cases = {
            "ours": build_suf_case(),
            "SBX": build_peer_case("peer_cases:time_sbx_sac", **workload, steps=steps // 4),
        }
        title = f"finetune on {env}, width {width}, batch {batch_size}, per environment step"
        yield Benchmark(title, "ms", cases, [Ratio("SBX", "ours")], rounds=3)


def benchmark_gpu(data_directory: Path) -> Iterator[Benchmark]:
    for env, width, batch_size in [(HOPPER, 256, 256), ("Ant-v5", 1024, 512)]:
        build_suf_case, workload = _build_suf_workload(data_directory, env, width, batch_size, steps=600)
        cases = {
            "ours": build_suf_case(device="cuda"),
            "SBX": build_peer_case("peer_cases:time_sbx_sac", **workload, steps=400),
            "SB3": build_case("peer_cases:time_sb3_sac", **workload, steps=12),
            "auto": build_suf_case(device="cuda", method="auto", steps=1200),
        }
        title = f"finetune on a GPU: {env}, width {width}, batch {batch_size}, per environment step"
        yield Benchmark(title, "ms", cases, [Ratio("SBX", "ours"), Ratio("SB3", "ours")], rounds=3, on_gpu=True)


def benchmark_methods(data_directory: Path) -> Iterator[Benchmark]:
    build_suf_case, _ = _build_suf_workload(data_directory, HOPPER, 256, 256, steps=480)
    for backbone in ("iql", "td3bc", "cql"):
        names = ("auto", "suf", "unconstrained", "constrained")
        cases = {method: build_suf_case(backbone=backbone, method=method) for method in names}
        cases["suf, 16 environments"] = build_suf_case(backbone=backbone, envs=16)
        yield Benchmark(f"finetune from {backbone}, per environment step", "ms", cases, rounds=1)
    yield from benchmark_decorate(data_directory, envs=1)


def benchmark_bases(data_directory: Path) -> Iterator[Benchmark]:
    workload = {"dataset": write_d4rl_file(data_directory, PEN, 5000), "env": PEN}
    steps = {"mlp": 3000, "bet": 200, "diffusion": 100}
    training = {
        model: build_case("suf_cases:time_imitate", **workload, model=model, steps=steps[model]) for model in steps
    }
    yield Benchmark("imitate, per update", "ms", training, rounds=1)
    calls = {
        policy_type: build_case("suf_cases:time_policy_call", **workload, policy_type=policy_type, call_count=200)
        for policy_type in (*steps, "decorate")
    }
    yield Benchmark("load_policy on Adroit, one observation", "us", calls)


def benchmark_upkeep(data_directory: Path) -> Iterator[Benchmark]:
    env = "HalfCheetah-v5"
    workload = {"dataset": write_d4rl_file(data_directory, env), "env": env}
    cases = {
        "evaluate": build_case("suf_cases:time_evaluate", **workload, episodes=10),
        "simulator": build_case("suf_cases:time_unwrapped_steps", env=env),
    }
    yield Benchmark("Evaluation, per step", "us", cases, [Ratio(*cases)])
    parts = {
        task_name: build_case("suf_cases:time_periodic_task", **workload, task_name=task_name, online_rows=300_000)
        for task_name in ("checkpoint", "diagnostics")
    }
    yield Benchmark("After 300,000 online steps", "ms", parts)


def benchmark_growth(data_directory: Path) -> Iterator[Benchmark]:
    """Check that time per step does not grow with run size. A low update ratio exposes other costs."""
    times, peaks = {}, {}
    for name, factor in {"ten times": 10, "50,000 steps on 1,000,000 rows": 1}.items():
        report = str(data_directory / f"peak-{factor}")
        workload = {
            "dataset": write_d4rl_file(data_directory, HOPPER, factor * 10**6),
            "env": HOPPER,
            "steps": factor * 50_000,
        }
        rates = {"envs": 16, "critic_utd": 1 / 16, "actor_utd": 1 / 64, "method": "suf"}
        times[name] = build_case("suf_cases:time_long_run", **workload, **rates, memory_report=report)
        peaks[name] = build_case("suf_cases:read_memory_report", path=report)
    yield Benchmark("Growth: time per step", "us", times, [Ratio(*times)], rounds=1)
    yield Benchmark("Growth: peak memory", "MB", peaks, rounds=1)


GROUPS = {name.removeprefix("benchmark_"): group for name, group in globals().items() if name.startswith("benchmark_")}
if not shutil.which("nvidia-smi"):
    del GROUPS["gpu"]
GROUPS_WITHOUT_TARGETS = ("sizes", "gpu", "methods", "bases", "upkeep", "growth")
DEFAULT_GROUPS = tuple(name for name in GROUPS if name not in GROUPS_WITHOUT_TARGETS)


def main(groups: tyro.conf.Positional[tuple[str, ...]] = DEFAULT_GROUPS) -> None:
    """Run the named benchmark groups, or `all`. The default is the groups that have performance targets."""
    if unknown := set(groups) - {"all", *GROUPS}:
        sys.exit(f"unknown group {min(unknown)}; expected all or one of {', '.join(GROUPS)}")
    with tempfile.TemporaryDirectory() as data_directory:
        for group in GROUPS if "all" in groups else groups:
            for benchmark in GROUPS[group](Path(data_directory)):
                print(*benchmark.format_report(benchmark.run()), sep="\n", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
