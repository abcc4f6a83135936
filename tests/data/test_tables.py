"""CSV dialects, spreadsheet exports and their error messages."""

import re

import numpy as np
import pytest
from layouts import compute_expected_rows, flatten_rows, format_csv, make_random_episodes

from torchrl_suf import load_dataset
from torchrl_suf.errors import InputError

EPISODES = make_random_episodes(0)
TEXT = format_csv(EPISODES)
HEADER = TEXT.splitlines()[0]


def load_csv(tmp_path, text, columns=None):
    (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_dataset(tmp_path / "log.csv", columns)


def map_lines(transform):
    return "\n".join(map(transform, TEXT.splitlines()))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=name)
        for name, text in {
            "semicolons": TEXT.replace(",", ";"),
            "decimal commas": TEXT.replace(",", ";").replace(".", ","),
            "quoted decimal commas": map_lines(lambda line: '"' + line.replace(",", '","').replace(".", ",") + '"'),
            "tabs": TEXT.replace(",", "\t"),
            "byte-order mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
            "old Mac line ends": TEXT.replace("\n", "\r"),
            "capitals": TEXT.upper(),
            "German": TEXT.replace("True", "WAHR").replace("False", "FALSCH"),
            "spaces": TEXT.replace(",", " , "),
            "empty rows": "\n\n" + TEXT.replace("\n", "\n\n,,,,,,,,\n  \n"),
            "title": 'sep=,\n"Rig 7, actions and states",,,,,,,,\n\n' + TEXT,
            "savetxt": "# " + TEXT,
            "other names": TEXT.replace("obs_", "State ")
            .replace("action_0", "act[0]")
            .replace("action_1", "act[1]")
            .replace("reward", "Reward (EUR)"),
            "other order": map_lines(lambda line: ",".join(line.split(",")[::-1])),
            "an index, a comment and empty columns": map_lines(lambda line: f',{line},"a, b\nc",,').replace(
                '"a, b\nc"', "note", 1
            ),
            "a Windows-1252 comment": map_lines(lambda line: line + ",20 °C").encode("cp1252"),
            "named episodes": re.sub(r"(?m)^(\d+),", r"run \1,", TEXT),
            "minus signs": re.sub(r",-", ",\N{MINUS SIGN}", TEXT),
        }.items()
    ],
)
def test_csv_dialects_load_identically(text, tmp_path):
    np.testing.assert_array_equal(flatten_rows(load_csv(tmp_path, text)), compute_expected_rows(EPISODES, False))


def test_columns_option_selects_nonstandard_names(tmp_path):
    text = TEXT.replace(HEADER, "trial,z,y,x [m],u1,u2,gain,fell,timeout")
    columns = {
        "observation": ["Z", "y", "x [m]"],
        "action": "u*",
        "reward": "gain",
        "terminated": "fell",
        "episode": "trial",
    }
    np.testing.assert_array_equal(
        flatten_rows(load_csv(tmp_path, text, columns)), compute_expected_rows(EPISODES, False)
    )
    with pytest.raises(InputError, match=r"no observations among trial, z, y.*--columns"):
        load_csv(tmp_path, text)
    with pytest.raises(InputError, match="no column speed for the observation"):
        load_csv(tmp_path, text, columns | {"observation": "speed"})
    with pytest.raises(InputError, match="no role prize"):
        load_csv(tmp_path, text, columns | {"prize": "gain"})


def test_numbered_columns_are_sorted_numerically(tmp_path):
    names = sorted(f"obs{i}" for i in range(12))
    row = ",".join(name[3:] for name in names)
    data = load_csv(tmp_path, f"{','.join(names)},action,terminated\n{row},0.5,1\n")
    assert data["observation"].tolist() == [list(range(12))]


def test_no_transition_crosses_a_step_gap(tmp_path):
    data = load_csv(tmp_path, "episode,step,obs,action\n" + "".join(f"0,{t},{t},0\n" for t in (0, 10, 20, 50, 60)))
    assert get_observation_pairs(data) == [(0, 10), (10, 20), (50, 60)]


def get_observation_pairs(data):
    return list(
        zip(data["observation"].flatten().tolist(), data["next", "observation"].flatten().tolist(), strict=True)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\nobs,action,done\n1,2,0\n\n  \n1,nan,1\n", "line 6 has nan in column action"),
        ("obs,action,done\n1,2,0\n1e40,2,1\n", "line 3 has 1e\\+40 in column obs"),
        ("obs,action,done\n1,2,0\n,2,1\n", "line 3 has an empty cell in column obs"),
        ("obs,action,done\n1,2,0\n1,2\n", "line 3 has 2 cells, but the header has 3"),
        ("obs,action,done\n1,2,0\n1,5,2,1\n", "line 3 has 4 cells"),
        ("obs,action,done\n1,#DIV/0!,0\n", "line 2 has #DIV/0! in column action, which is not a plain number"),
        ("obs,action,done\n1,2,3\n", "line 2 has 3.0 in column done, which must be true or false"),
        ("obs;action;done\n1.234;0,5;1\n", "line 2 has 0,5 in column action, but line 2 has 1.234 in column obs"),
        ('obs,action,done\n"1,234",2,1\n', "line 2 has 1,234 in column obs, whose comma may be a thousands separator"),
        ("obs,action,done\n1,2,1\n".encode("utf-16"), "save it as CSV UTF-8"),
        ("obs,state,action,done\n1,1,2,1\n", "obs and state could both be the observation"),
        ("obs_0,obs_2,action,done\n1,1,2,1\n", "gap or a duplicate"),
        ("obs_a,obs_a,action,done\n1,1,2,1\n", "two columns are named obs_a"),
        ("episode,step,obs,action\n0,0,1,1\n0,0,2,2\n", "the same episode and step"),
        ("obs,action,done\n", "no rows"),
        ("", "empty"),
    ],
)
def test_error_names_the_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_csv(tmp_path, text)
