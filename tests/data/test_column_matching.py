"""Matching of columns and dict entries by name, and the `columns` option."""

import json

import layouts
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import write_hdf5

from torchrl_suf import collect, finetune, inspect, load_dataset
from torchrl_suf.data.loading import Datasets
from torchrl_suf.errors import InputError

VALUES = {"obs_x": 1, "obs_y": 2, "obs_z": 3, "next_obs_x": 4, "next_obs_y": 5, "next_obs_z": 6, "act_u": 7, "act_v": 8}


def write_table(path, values):
    """Writes one terminated row in the format given by the suffix of `path`."""
    columns = {name: [float(value)] for name, value in (values | {"terminated": 1}).items()}
    rows = [list(columns), [value for (value,) in columns.values()]]
    match path.suffix:
        case ".csv":
            path.write_text("\n".join(",".join(map(str, row)) for row in rows))
        case ".xlsx":
            layouts.write_xlsx(path, log=rows)
        case ".parquet":
            pq.write_table(pa.table(columns), path)
        case ".npz":
            np.savez(path, **columns)
        case ".h5":
            write_hdf5(path, **columns)
    return path


@pytest.mark.parametrize("seed", range(3))
def test_loading_is_invariant_to_column_and_file_order(seed, tmp_path):
    generator = np.random.default_rng(seed)
    paths = [
        write_table(
            tmp_path / f"log.{suffix}", {str(name): VALUES[name] for name in generator.permutation(list(VALUES))}
        )
        for suffix in generator.permutation(["csv", "xlsx", "parquet", "npz", "h5"])
    ]
    stored = {"observation": ["obs_z", "obs_x", "obs_y"], "action": ["act_v", "act_u"]}
    for column_order in (None, stored):
        dataset = Datasets(paths, {}, column_order=column_order).read()
        names, data = dataset.column_names, dataset.transitions
        assert column_order in (None, names)
        for role in ("observation", "action"):
            assert data[role].tolist() == [[VALUES[name] for name in names[role]]] * 5
        assert (data["next", "observation"] == data["observation"] + 3).all()


def test_matching_accepts_name_variants_and_rejects_different_names(tmp_path):
    first = write_table(tmp_path / "a.csv", {"obs_x": 1, "obs_y": 2, "action": 0})
    second = write_table(tmp_path / "b.csv", {"State.Y [m]": 2, "State.X [m]": 1, "action": 0})
    third = write_table(tmp_path / "c.csv", {"obs_x": 1, "obs_w": 2, "action": 0})
    assert load_dataset([first, second])["observation"].tolist() == [[1, 2]] * 2
    with pytest.raises(InputError, match=r"c\.csv: the observation columns are obs_x, obs_w, but those of .*a\.csv"):
        load_dataset([first, second, third])


def test_lerobot_motors_are_matched_by_name(tmp_path):
    episodes = layouts.make_random_episodes(0)
    swapped = [episode._replace(actions=episode.actions[:, ::-1]) for episode in episodes]
    for name, motors, content in (("a", ["pan", "lift"], episodes), ("b", {"motors": ["lift", "pan"]}, swapped)):
        path = layouts.write_lerobot(tmp_path / name, content) / "meta/info.json"
        info = json.loads(path.read_text())
        info["features"]["action"] = {"shape": [2], "names": motors}
        path.write_text(json.dumps(info))
    first, second = load_dataset([tmp_path / "a", tmp_path / "b"])["action"].chunk(2)
    assert first.tolist() == second.tolist()


def test_wildcard_is_in_numeric_order_except_in_format_version_1(tmp_path):
    indices = sorted(range(12), key=str)
    path = write_table(tmp_path / "log.csv", {"obs": 0} | {f"torque_{index}": index for index in indices})
    for version, expected in ((2, list(range(12))), (1, indices)):
        dataset = Datasets([path], {"action": "torque_*"}, format_version=version).read()
        assert dataset.transitions["action"].tolist() == [expected]
        assert dataset.column_names == {"action": [f"torque_{index}" for index in expected]}


def test_entries_are_sorted_except_in_format_version_1():
    log = {"obs": {"b": [1.0], "a": [2.0]}, "action": [0.0], "terminated": [1]}
    for version, expected in ((2, ["a", "b"]), (1, ["b", "a"])):
        assert list(Datasets([log], {}, format_version=version).read().transitions["observation"].keys()) == expected


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_observation_columns_take_priority_over_scalar_state(suffix, tmp_path):
    path = write_table(tmp_path / f"log.{suffix}", {"state": 9, "obs_0": 1, "obs_1": 2, "action": 0})
    assert load_dataset(path)["observation"].tolist() == [[1, 2]]
    assert Datasets([path], {}, format_version=1).read().transitions["observation"].flatten().tolist() == [9]
    with pytest.raises(InputError, match="either action or action_0"):
        load_dataset(write_table(path, {"obs": 1, "action": 0, "action_0": 1}))


def test_minari_entries_are_selected_except_in_format_version_1(tmp_path):
    directory = collect("random", env="Target-v0", env_kwargs={"as_dict": True}, episodes=1, out=tmp_path / "data")
    entries, columns = load_dataset(directory)["observation"], {"observation": ["y", "inner/x"]}
    expected = np.column_stack([entries["y"], entries["inner", "x"]])
    np.testing.assert_array_equal(load_dataset(directory, columns)["observation"], expected)
    assert (Datasets([directory], columns, format_version=1).read().transitions["observation"] == entries).all()


@pytest.mark.parametrize("write", layouts.ALL_LAYOUTS)
def test_columns_option_is_never_ignored(write, tmp_path):
    source = write(tmp_path, layouts.make_random_episodes(0))
    for role in ("observation", "action", "reward", "terminated", "episode", "success", "time", "unknown"):
        with pytest.raises(InputError, match="column|infos"):  # noqa: RUF043
            load_dataset(source, {role: "absent"})
    assert "reward" not in load_dataset(source, {"reward": []})["next"]


def test_columns_option_applies_to_the_collected_data_of_a_run(quick):
    run = finetune(**quick)
    assert "reward" in load_dataset(run)["next"] and "reward" not in load_dataset(run, {"reward": []})["next"]
    with pytest.raises(InputError, match="cannot select the reward"):
        load_dataset(run, {"reward": "absent"})


def test_columns_option_may_apply_to_only_one_source(tmp_path):
    sources = [
        layouts.write_minari_hdf5(tmp_path, layouts.make_random_episodes(0)),
        layouts.write_csv_log(tmp_path, layouts.make_random_episodes(0)),
    ]
    assert (load_dataset(sources, {"observation": "obs_*"}) == load_dataset(sources)).all()


def test_inspect_rejects_env_kwargs_without_env(target_data):
    with pytest.raises(InputError, match="--env-kwargs needs an environment"):
        inspect(target_data, env_kwargs={"low": 0})


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "npz", "h5"])
def test_overflow_error_names_the_value_and_only_the_invalid_file(suffix, tmp_path):
    valid = write_table(tmp_path / "valid.csv", {"obs": 1, "action": 0})
    with pytest.raises(InputError, match=r"large\.\w+: .*1e\+40.*overflows float32") as error:
        load_dataset([valid, write_table(tmp_path / f"large.{suffix}", {"obs": 1e40, "action": 0}), valid])
    assert "valid.csv" not in str(error.value)


def test_error_names_the_corrupt_file_in_a_directory(tmp_path):
    (layouts.write_lerobot(tmp_path, layouts.make_random_episodes(0)) / "data/chunk-000/file-003.parquet").write_text(
        "damaged"
    )
    with pytest.raises(InputError, match=r"file-003\.parquet cannot be read"):
        load_dataset(tmp_path)


def test_xlsx_errors_name_the_sheet(tmp_path):
    rows = [["obs", "action", "done"], [1, 2, 0], [1, "#DIV/0!", 1]]
    with pytest.raises(InputError, match="row 3 of sheet log has #DIV/0! in column action"):
        load_dataset(layouts.write_xlsx(tmp_path / "a.xlsx", log=rows))
    with pytest.raises(InputError, match="the sheets monday, tuesday each contain a table"):
        load_dataset(layouts.write_xlsx(tmp_path / "b.xlsx", monday=rows, tuesday=rows))
