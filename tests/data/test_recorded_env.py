"""The environment recorded in a dataset's metadata."""

import json

import layouts
import pytest

from torchrl_suf import finetune
from torchrl_suf.commands.rollouts import collect
from torchrl_suf.config.settings import InspectSettings
from torchrl_suf.data.loading import Datasets
from torchrl_suf.errors import InputError
from torchrl_suf.simulation.env_factory import resolve_env_config
from torchrl_suf.simulation.task_presets import get_task_preset


def update_specs(directory, **specs):
    path = directory / "data/metadata.json"
    specs = {name: json.dumps({"id": "Target-v0"} | spec) for name, spec in specs.items()}
    path.write_text(json.dumps(json.loads(path.read_text()) | specs))
    return directory


def write_minari(directory, **specs):
    """Writes a Minari dataset whose longest episode has 6 steps."""
    directory.mkdir(exist_ok=True)
    return update_specs(layouts.write_minari_hdf5(directory, layouts.make_random_episodes(0)), **specs)


@pytest.mark.parametrize(("recorded", "expected"), [(4, 6), (8, 8), (1e6, 10**6)])
def test_time_limit_covers_the_longest_episode(recorded, expected, tmp_path):
    directory = write_minari(tmp_path, env_spec={"max_episode_steps": recorded})
    assert Datasets([directory], {}).env.read_metadata().time_limit == expected


def test_run_stores_the_extended_time_limit(quick, tmp_path):
    directory = collect("random", env="Target-v0", episodes=2, out=tmp_path / "data")
    update_specs(directory, env_spec={"max_episode_steps": 4})
    run = finetune(**quick | {"dataset": directory, "env": None})
    assert run.read_config().settings.env_kwargs == {"max_episode_steps": 10}


def test_invalid_time_limit_is_rejected(tmp_path):
    with pytest.raises(InputError, match="max_episode_steps must be a positive integer"):
        _ = Datasets([write_minari(tmp_path, env_spec={"max_episode_steps": 2.5})], {}).env


@pytest.mark.parametrize(("env_kwargs", "expected"), [({}, 200), ({"max_episode_steps": 50}, 50)])
def test_preset_overrides_recorded_limit_but_not_user_limit(env_kwargs, expected, tmp_path):
    path = layouts.write_maniskill(tmp_path, layouts.make_random_episodes(0))
    path.with_suffix(".json").write_text(json.dumps({"env_info": {"env_id": "StackCube-v1", "max_episode_steps": 50}}))
    env_config = resolve_env_config(InspectSettings(dataset=(), env_kwargs=env_kwargs), Datasets([path], {}).env)
    assert get_task_preset(env_config).apply_to(env_config).kwargs["max_episode_steps"] == expected


def test_evaluation_spec_is_preferred(tmp_path):
    collection = {"max_episode_steps": 1e6, "kwargs": {"reset_target": True}}
    evaluation = {"max_episode_steps": 3, "kwargs": {"reset_target": False, "maze_map": [[1, "r", "g"]]}}
    env_config = Datasets([write_minari(tmp_path, env_spec=collection, eval_env_spec=evaluation)], {}).env
    assert env_config.kwargs == evaluation["kwargs"] | {"max_episode_steps": 3}


def test_order_of_datasets_does_not_change_the_environment(tmp_path):
    short, long, other = (
        write_minari(tmp_path / str(limit), env_spec={"max_episode_steps": limit, "kwargs": {"low": low}})
        for limit, low in ((7, 0), (9, 0), (8, 1))
    )
    for sources in ([short, long], [long, short]):
        assert Datasets(sources, {}).env.kwargs == {"low": 0, "max_episode_steps": 9}
    assert Datasets([short, other], {}).env is None


@pytest.mark.parametrize(
    "spec",
    [
        {"id": "toys:Target-v0"},
        {"id": "<object>"},
        {"additional_wrappers": [{"entry_point": "toys:Filtered"}]},
        {"id": "GymV26Environment-v0", "kwargs": {"env_id": "toys"}},
        {"kwargs": {"entry_point": "toys"}},
        {"kwargs": {"wrappers": ["toys"]}},
        {"kwargs": {"xml_file": "model"}},
        {"kwargs": {"options": {"robot": ["toys.Target"]}}},
        {"kwargs": {"scene": "../scene"}},
    ],
)
def test_reference_to_code_or_a_file_is_not_used(spec, tmp_path):
    assert Datasets([write_minari(tmp_path, env_spec=spec)], {}).env is None
