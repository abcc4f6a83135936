from torchrl_suf.sweeps.grid import read_study, restore_legacy_names


def test_new_names_hash_env_kwargs_and_legacy_names_are_kept(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text('[grid]\nenv_kwargs = [{token = "SECRET0"}, {token = "SECRET1"}]')
    (tmp_path / "env_kwargs=_token_SECRET0_").mkdir()
    stored, new = restore_legacy_names(read_study(path), tmp_path).runs.items()
    assert stored == ("env_kwargs=_token_SECRET0_", {"env_kwargs": {"token": "SECRET0"}})
    assert "SECRET" not in new[0]
