"""Logs with appended sessions, dropped rows, several files, latched flags, units and unreliable clocks."""

from datetime import datetime, timedelta

import numpy as np
import pytest
from logs import find_rows, write_csv

from torchrl_suf import load_dataset
from torchrl_suf.data.loading import Datasets
from torchrl_suf.data.transitions import compute_checksum
from torchrl_suf.errors import InputError

LENGTHS = (20, 12, 20, 7, 20, 15)  # the time limit is 20


def make_log(*names, lengths=LENGTHS):
    """`names` selects the columns to add to the observation, action and reward."""
    generator = np.random.default_rng(0)
    episodes, steps = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    log = {"obs_x": episodes + 0.01 * steps, "action": generator.uniform(-1, 1, len(steps))}
    log["reward"] = generator.normal(-1, 0.05, len(steps))
    optional = {"episode": episodes, "step": steps, "time": 0.1 * steps, "next_obs_x": log["obs_x"] + 0.01}
    optional["done"] = 1 * (steps == np.array(lengths)[episodes] - 1)
    optional["timestamp"] = 0.1 * np.arange(len(steps)) + 60 * episodes
    return log | {name: optional[name] for name in names}


def select_rows(log, rows):
    return {name: values[rows] for name, values in log.items()}


def concatenate_logs(*logs):
    return {name: np.concatenate([log[name] for log in logs]) for name in logs[0]}


def count_endings(data):
    """Asserts that no transition crosses a boundary, and returns the episode and termination counts."""
    changes = data["next", "observation"] - data["observation"]
    assert changes.min() > -1e-4 and changes.max() < 0.0101
    return len(find_rows(data, "done")), len(find_rows(data, "terminated"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("jitter", "offset"), [(0, 0), (0, 0.013), (0.005, 0), (0.02, 0.05)])
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_appended_sessions_stay_separate(seed, jitter, offset, is_interleaved, tmp_path):
    generator, log = np.random.default_rng(seed), make_log("episode", "time", "done")
    log = select_rows(log, np.argsort(log["time"], stable=True)) if is_interleaved else log
    first, second = (log | {"time": log["time"] + start + generator.uniform(0, jitter, 94)} for start in (0, offset))
    if is_interleaved and not jitter + offset:
        second["time"] += 1e-6
    path = write_csv(tmp_path / "log.csv", concatenate_logs(first, second | {"obs_x": log["obs_x"] + 50}))
    assert count_endings(load_dataset(path)) == (12, 6)


@pytest.mark.parametrize("names", [["episode"], []])
def test_delayed_row_is_sorted(names):
    log, order = make_log("timestamp", "done", *names), np.r_[0:3, 4:9, 3, 9:94]
    assert compute_checksum(load_dataset(select_rows(log, order))) == compute_checksum(load_dataset(log))


@pytest.mark.parametrize("seconds", [0.15, 0.5, 0.53, 0.55])
@pytest.mark.parametrize("has_ids", [False, True])
def test_clock_rollback_preserves_row_order(seconds, has_ids):
    log = make_log("timestamp", "done", *["episode"] * has_ids)
    log["timestamp"] += np.random.default_rng(0).uniform(0, 0.005, 94)
    log["timestamp"][10:] -= seconds
    episode_count, termination_count = count_endings(load_dataset(log))
    assert episode_count == 7
    assert termination_count == 3 or not has_ids


@pytest.mark.parametrize("names", [("episode", "step"), ("step",), ("episode", "time"), ("time",)])
@pytest.mark.parametrize("dropped", [[0], [5], [18], [19], [5, 6, 40], [5, 37, 64]])
@pytest.mark.parametrize("time_limit", [None, 20])
def test_dropped_rows_do_not_make_a_time_limit_a_termination(names, dropped, time_limit):
    log = select_rows(make_log("done", *names), np.delete(np.arange(94), dropped))
    if dropped == [5, 37, 64] and "time" in names and time_limit is None:
        log = concatenate_logs(log, make_log("done", *names, lengths=[20]))  # timestamps give no certain length
    assert count_endings(Datasets([log], {}).read(time_limit).transitions)[1] == 3


def test_global_counter_with_a_dropped_row_gives_the_length():
    log = make_log("episode", "done") | {"step": np.arange(94)}
    assert count_endings(load_dataset(select_rows(log, np.delete(np.arange(94), 40)))) == (7, 3)


@pytest.mark.parametrize("names", [("episode", "step"), ("step",), ("time",)])
@pytest.mark.parametrize("row", [1, 10, 19, 25, 45, 78])
def test_file_boundary_in_an_episode_changes_no_termination(names, row):
    log = make_log("done", *names)
    assert count_endings(load_dataset([select_rows(log, slice(row)), select_rows(log, slice(row, None))]))[1] == 3


@pytest.mark.parametrize("names", [("done",), ("done", "step"), ("done", "next_obs_x"), ("episode",), ("step",)])
@pytest.mark.parametrize("final_reward", [None, 100, -100, -0.7])
def test_file_per_episode_equals_one_file(names, final_reward, tmp_path):
    log, last_rows = make_log(*names), np.cumsum(LENGTHS) - 1
    if final_reward is not None:
        log["reward"][last_rows[1::2]] = final_reward
    parts = np.split(np.arange(94), last_rows[:-1] + 1)
    paths = [write_csv(tmp_path / f"{index}.csv", select_rows(log, rows)) for index, rows in enumerate(parts)]
    data = load_dataset(paths)
    assert compute_checksum(data) == compute_checksum(load_dataset(write_csv(tmp_path / "all.csv", log)))
    assert "done" not in names or count_endings(data) == (6, 3)


def test_time_limit_is_inferred_per_file():
    assert count_endings(load_dataset([make_log("done"), make_log("done", lengths=[50, 30, 50])])) == (9, 4)


@pytest.mark.parametrize("names", [(), ("step",), ("time",), ("timestamp",), ("next_obs_x",)])
def test_latched_flag_is_distinguished_from_one_step_episodes(names):
    log = make_log("done", *names)
    expected = compute_checksum(load_dataset(log))
    log["done"][29:32] = log["done"][-2:] = 1
    assert compute_checksum(load_dataset(log)) == expected
    assert count_endings(load_dataset(make_log("done", *names, lengths=[20, 12, 1, 1, 20, 1]))) == (6, 4)
    assert len(find_rows(load_dataset(make_log("done", *names, lengths=[1] * 5)), "terminated")) == 5


@pytest.mark.parametrize(("name", "column"), [("obs_x", "obs_x"), ("obs_x", "obs_0"), ("action", "action")])
def test_mismatched_units_are_rejected(name, column, tmp_path):
    log = make_log("done")
    values = log.pop(name)
    plain, meters, spaced, millimeters = (
        write_csv(tmp_path / f"{index}.csv", log | {column + unit: values})
        for index, unit in enumerate(["", " [m]", "( m )", " [mm]"])
    )
    assert count_endings(load_dataset([plain, meters, spaced])) == (18, 9)
    with pytest.raises(InputError, match=r"3.csv: the unit of .*\[mm\] differs from that of .*\[m\] of .*1.csv"):
        load_dataset([plain, meters, millimeters])


def test_unit_must_match_the_stored_run():
    log = make_log("done")
    log["obs_x [mm]"] = log.pop("obs_x")
    with pytest.raises(InputError, match=r"unit of .* differs from that of obs_x \[m\] of the stored run"):
        Datasets([log], {}, column_order={"observation": ["obs_x [m]"]})


def test_pause_ends_an_episode_under_a_global_counter(tmp_path):
    log = make_log("timestamp") | {"step": np.arange(94)}
    log["timestamp"][5:] += 0.3  # a late sample
    for source in (log, write_csv(tmp_path / "log.csv", log)):
        assert count_endings(load_dataset(source)) == (6, 0)


def write_dated_log(path, date_format, order, start=datetime(2026, 1, 1, 23, 59, 59)):
    log = make_log("episode", "timestamp", "done")
    dates = (start + timedelta(seconds=seconds) for seconds in log["timestamp"])
    log["timestamp"] = np.array([date.strftime(date_format) for date in dates])
    return write_csv(path, select_rows(log, order))


@pytest.mark.parametrize("date_format", ["%d/%m/%Y %H:%M:%S.%f", "%d.%m.%y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S.%f %p"])
@pytest.mark.parametrize("day", [1, 12, 31])
def test_local_dates_order_the_rows(date_format, day, tmp_path):
    order, start = np.random.default_rng(0).permutation(94), datetime(2026, 1, day, 23, 59, 59)
    assert count_endings(load_dataset(write_dated_log(tmp_path / "log.csv", date_format, order, start))) == (6, 3)


def test_unsortable_dates_are_rejected(tmp_path):
    path, date_format = tmp_path / "log.csv", "%d %b %Y %H:%M:%S.%f"
    assert count_endings(load_dataset(write_dated_log(path, date_format, np.arange(94)))) == (6, 3)
    with pytest.raises(InputError, match=r"date format in column timestamp.*--columns"):
        load_dataset(write_dated_log(path, date_format, np.random.default_rng(0).permutation(94)))
    write_csv(path, {"time": ["01/02/2026 10:00", "02/01/2026 10:00"], "obs": [0.0, 1], "action": [0.0, 1]})
    with pytest.raises(InputError, match=r"whether the day or the month is first.*--columns"):
        load_dataset(path)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_rows_without_clock_are_rejected(seed, tmp_path):
    log = select_rows(make_log("episode", "done"), np.random.default_rng(seed).permutation(94))
    for source in (log, write_csv(tmp_path / "log.csv", log)):
        with pytest.raises(InputError, match=r"rows are shuffled.*--columns"):
            load_dataset(source)


def test_interleaved_rows_without_clock_are_regrouped():
    log, order = make_log("episode", "done"), np.argsort(make_log("step")["step"], stable=True)
    assert compute_checksum(load_dataset(select_rows(log, order))) == compute_checksum(load_dataset(log))
