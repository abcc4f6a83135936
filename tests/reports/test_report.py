import csv
import json
import shutil
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.text import Text
from paths import TESTS
from residual_toys import biased_reach

from torchrl_suf import decorate, finetune, report
from torchrl_suf.analysis.aggregates import compute_bootstrap_estimate, compute_interquartile_mean
from torchrl_suf.cli import main
from torchrl_suf.core.storage import load_state, save_state
from torchrl_suf.errors import InputError
from torchrl_suf.reports import figures
from torchrl_suf.reports.comparison import aggregate_variants, group_runs
from torchrl_suf.reports.results import read_results

STORED = TESTS / "format_1"


@pytest.fixture
def write_run(quick, tmp_path):
    """Return a function that writes a synthetic run, with `returns` spaced over 1,000 steps."""
    template = finetune(**quick).path

    def write(name, returns, summary=(), **settings):
        (directory := tmp_path / "runs" / name).mkdir(parents=True)
        for file, changes in {"config.json": settings, "summary.json": {"env_steps": 1000, **dict(summary)}}.items():
            (directory / file).write_text(json.dumps(json.loads((template / file).read_text()) | changes))
        rows = [
            f"online,{step:.0f},{value}"
            for step, value in zip(np.linspace(0, 1000, len(returns)), returns, strict=True)
        ]
        (directory / "metrics.csv").write_text("\n".join(["phase,env_steps,return", *rows]))
        return directory

    return write


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_interquartile_mean_and_interval_match_rliable():
    from rliable import library, metrics

    scores = np.random.default_rng(0).lognormal(size=(7, 5)) * [1, 2, 4, 8, 16]  # runs by tasks
    np.random.seed(0)
    points, intervals = library.get_interval_estimates(
        {"": scores}, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=4000
    )
    value, low, high = compute_bootstrap_estimate(list(scores.T), compute_interquartile_mean)
    assert value == pytest.approx(points[""][0])
    assert [low, high] == pytest.approx(intervals[""][:, 0], abs=0.06 * (high - low))


def test_scores_are_grouped_and_normalized(write_run, tmp_path):
    for seed, final in enumerate([3234.3, -20.272305]):
        write_run(f"a{seed}", [0, final], env="Hopper-v5", dataset=["x/data.h5"], seed=seed)
    write_run("b", [0, 1607.01], env="Hopper-v5", dataset=["x/data.h5"], critic_utd=5.0)
    write_run("c", [0, 1], env="Hopper-v5", dataset=["y/data.h5"], dataset_checksum=1, method="auto")
    write_run("scratch", [0, 1], env="Hopper-v5", dataset=[], method="sac")
    write_run("raw", [-50, 100, 0], {"random_return": -100}, critic_utd=5.0, dataset=["toy.h5"], dataset_checksum=2)
    tasks = group_runs(read_results([tmp_path / "runs"])[0])
    assert {task.name: {name: len(runs) for name, runs in task.variants.items()} for task in tasks} == {
        "Hopper-v5, x/data.h5": {"sac": 1, "suf critic_utd=2": 2, "suf critic_utd=5": 1},
        "Hopper-v5, y/data.h5": {"auto": 1, "sac": 1},
        "Target-v0, toy.h5": {"suf critic_utd=5": 1},
    }
    assert tasks[0].normalize_final_values()["suf critic_utd=2"] == pytest.approx([100, 0])
    count, estimate = aggregate_variants(tasks)["suf critic_utd=5"]
    assert count == 2 and estimate.value == pytest.approx(50, abs=0.01)


def test_figures_plot_the_expected_values(write_run, tmp_path, monkeypatch):
    write_run("a", [0, 10, 40], {"ncd": 0.25, "action_distances": [0, 0, 0, 3]}, seed=1)
    write_run("b", [0, 20], {"ncd": 0.75, "action_distances": [0, 0, 3, 3]}, seed=2)
    write_run("c", [5, 7], {"ncd": 0, "action_distances": []}, actor_utd=1.0)
    captured_axes = []
    monkeypatch.setattr(figures, "encode_png", lambda figure: captured_axes.append(figure.axes[0]) or b"")
    names = [figure.file_name for figure in figures.draw_figures(group_runs(read_results([tmp_path / "runs"])[0]))]
    axes = dict(zip(names, captured_axes, strict=True))
    assert axes["curves.png"].lines[0].get_xydata().tolist() == [[0, 0], [500, 10], [1000, 30]]
    assert {20, 40} < set(axes["curves.png"].collections[0].get_paths()[0].vertices[:, 1])
    assert {text.get_position(): text.get_text() for text in axes["rates.png"].texts} == {
        (0, 0): "30\n(0.50)",
        (0, 1): "7\n(0.00)",
    }
    assert axes["distances.png"].patches[0].get_data().values[[0, -1]].tolist() == [62.5, 37.5]


def test_page_of_trained_runs_is_self_contained(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = finetune(**quick)
    residual = decorate(biased_reach, env="Reach-v0", steps=64, eval_episodes=8, out="residual", progress=False)
    shutil.copytree(run, "unfinished", ignore=shutil.ignore_patterns("summary.json"))
    assert main(["report", "."]) == 0
    page = ParsedPage(tmp_path / "report/index.html")
    assert sum(source.startswith("data:image/png") for source in page.sources) == 6 == len(page.sources) - 1
    assert "unfinished: it has not finished" in page.texts
    assert f"{100 * residual.summary['base_success']:.1f}" in page.texts
    with open("report/runs.csv", encoding="utf-8-sig") as file:  # noqa: PTH123
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert float(rows["run"]["final_score"]) == pytest.approx(run.summary["final_return"])

    report(residual)
    assert {path.name for path in (tmp_path / "report").glob("*.png")} == {"curves.png", "aggregate.png", "success.png"}
    with pytest.raises(InputError, match="never overwritten"):
        report(residual, out=run)


@pytest.mark.parametrize("name", ["<script>alert(1)<", "=1+1", "@x", "-2", " +1", r"$\frac{$", "{{ 7*7 }}"])
def test_names_are_escaped_in_html_csv_and_figures(name, write_run, tmp_path):
    run = write_run(name, [0, 1], env=name, method=name)
    page = ParsedPage(report(run, out=tmp_path / "report"))
    assert name in page.texts and "script" not in page.tags
    with (tmp_path / "report/runs.csv").open(encoding="utf-8-sig") as file:
        _, row = csv.reader(file)
    assert row[0] == row[3] == ("" if name[0] in "<${" else "'") + name


def test_report_rejects_paths_without_finished_runs(tmp_path):
    (tmp_path / "config.json").write_text("[]")
    with pytest.raises(InputError, match=r"no finished run.*damaged"):
        report(tmp_path, out=tmp_path / "report")
    with pytest.raises(InputError, match="not a directory"):
        report(tmp_path / "absent", out=tmp_path / "report")


@pytest.mark.parametrize(("max_bias", "scale"), [(5, "linear"), (100, "symlog")])
def test_large_bias_switches_to_a_symlog_axis(max_bias, scale, write_run, tmp_path, monkeypatch):
    metrics = Path(write_run("a", [0, 1], {"action_distances": []})) / "metrics.csv"
    header, *rows = metrics.read_text().splitlines()
    metrics.write_text("\n".join([f"{header},anb", f"{rows[0]},{max_bias}", f"{rows[1]},0.1"]))
    captured_axes = []
    monkeypatch.setattr(figures, "encode_png", lambda figure: captured_axes.append(figure.axes[0]) or b"")
    figures.draw_figures(group_runs(read_results([tmp_path / "runs"])[0]))
    assert (captured_axes[-1].get_ylabel(), captured_axes[-1].get_yscale()) == ("ANB", scale)
    assert not any("$" in label.get_text() for label in captured_axes[-1].get_yticklabels())  # formulas are not parsed


def get_groups(directory):
    """Return the names of the runs that each table row averages."""
    tasks = group_runs(read_results([directory])[0])
    assert len({task.name for task in tasks}) == len(tasks)
    return sorted(sorted(run.name for run in runs) for task in tasks for runs in task.variants.values())


def copy_stored_run(source, destination, **changes):
    config = shutil.copytree(STORED / source, destination) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return destination


@pytest.mark.parametrize("seed", range(4))
def test_runs_are_pooled_exactly_where_their_contents_are_equal(seed, tmp_path):
    rng, expected = np.random.default_rng(seed), {}
    for index in range(16):
        env, kwargs, checksum = identity = tuple(rng.integers(2, size=3).tolist())
        entries = [("gain", kwargs), ("mass", 1)]
        settings = {"env": "<object>", "fingerprints": {"env": str(env)}, "dataset_checksum": checksum, "seed": index}
        settings["dataset"] = [str(rng.choice(["a/data.h5", "moved/data.h5", "<arrays>"]))]
        settings["env_kwargs"] = dict(entries[:: rng.choice([1, -1])])
        expected.setdefault(identity, []).append(copy_stored_run("finetune", tmp_path / f"{index:02}", **settings).name)
    assert get_groups(tmp_path) == sorted(expected.values())


def test_a_stored_base_is_identified_by_its_weights(tmp_path):
    for name, path in {"a": "base", "moved": "elsewhere", "retrained": "base"}.items():
        copy_stored_run("decorate", tmp_path / name, base=path)
    checkpoint = tmp_path / "retrained/base/checkpoint.safetensors"
    state = load_state(checkpoint)
    next(iter(state["policies"]["last"].values())).add_(1)
    save_state(checkpoint, state)
    for name, content in {"onnx1": b"1", "onnx1-again": b"1", "onnx2": b"2"}.items():
        shutil.rmtree(copy_stored_run("decorate", tmp_path / name, base="base.onnx") / "base")
        (tmp_path / name / "base.onnx").write_bytes(content)
    assert get_groups(tmp_path) == [["a", "moved"], ["onnx1", "onnx1-again"], ["onnx2"], ["retrained"]]


def test_demonstrations_are_identified_by_their_content(tmp_path):
    for name, path, checksum in [("a", "x.h5", 1), ("moved", "y.h5", 1), ("other", "x.h5", 2)]:
        copy_stored_run("methods/decorate-rlpd", tmp_path / name, dataset=[path], dataset_checksum=checksum)
    assert get_groups(tmp_path) == [["a", "moved"], ["other"]]


@pytest.mark.parametrize("role", ["env", "base"])
@pytest.mark.parametrize("fingerprint", [None, "0-incomplete"])
def test_objects_that_are_not_known_to_be_equal_are_not_pooled(role, fingerprint, tmp_path):
    changes = {role: "<object>"} | ({"fingerprints": {role: fingerprint}} if fingerprint else {})
    for name in "ab":
        directory = copy_stored_run("decorate", tmp_path / name, **changes)
        if role == "base":
            shutil.rmtree(directory / "base")
    assert get_groups(tmp_path) == [["a"], ["b"]]


def test_python_environments_and_bases_are_grouped_by_fingerprint(tmp_path):
    options = {"steps": 8, "envs": 1, "eval_episodes": 1, "hidden": (8,), "progress": False, "compile": False}
    cases = {"a": (np.zeros_like, 2), "b": (np.zeros_like, 2), "base": (np.ones_like, 2), "env": (np.zeros_like, 3)}
    for seed, (name, (base, distance)) in enumerate(cases.items()):
        make_env = partial(lambda limit: gym.make("Reach-v0", falls_beyond=limit), distance)
        decorate(base, env=make_env, out=tmp_path / name, seed=seed, **options)
    assert get_groups(tmp_path) == [["a", "b"], ["base"], ["env"]]


def test_report_contains_no_value_of_env_kwargs(tmp_path, monkeypatch):
    runs = []
    for index in range(5):
        name = f"env_kwargs=_token_SECRET{index}_,seed=0"  # as in a study of release 0.1.0
        settings = {"env_kwargs": {"token": f"SECRET{index}"}, "base": f"bases/{name}"}
        runs.append(copy_stored_run("decorate", tmp_path / "runs" / name, **settings))
    (runs[2] / "config.json").write_bytes((runs[2] / "config.json").read_bytes() + b"\xff")
    (runs[3] / "metrics.csv").unlink()
    (runs[4] / "summary.json").unlink()
    texts = []
    monkeypatch.setattr(
        figures, "encode_png", lambda figure: texts.extend(map(Text.get_text, figure.findobj(Text))) or b""
    )
    page = report(tmp_path / "runs", out=tmp_path / "report").read_text()
    assert "SECRET" not in "".join([page, (tmp_path / "report/runs.csv").read_text(), *texts])
    assert "3 more are" in page and "env_kwargs #2 (token)" in page and len(get_groups(tmp_path / "runs")) == 2
