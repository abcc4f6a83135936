"""Checks that the user trusts the `module:name` references in a study file, before any is imported."""

from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

from torchrl_suf.core.trust import Reference, is_import_name
from torchrl_suf.errors import InputError
from torchrl_suf.runs.directory import Config, Run
from torchrl_suf.sweeps.grid import Study, TomlTable


def get_code_settings(settings: TomlTable) -> dict[str, str]:
    """Return the entries `env` and `base` of `settings` that are `module:name` references."""
    env, base = settings.get("env") or "", settings.get("base") or ""
    return ({"env": env} if ":" in env else {}) | ({"base": base} if is_import_name(base) else {})


def read_parent_config(settings: TomlTable) -> Config | None:
    """Return the config of the run in `pretrained` or `base`, or `None`. The job reports an unreadable one."""
    path = settings.get("pretrained") or settings.get("base")
    try:
        return None if path is None else Run.open(path).read_config()
    except InputError:
        return None


def require_trusted_code(study: Study, path: Path, trusted_names: Collection[str]) -> None:
    """Record trust in the references of `study`, by both path and content, so that the file can be edited or moved.

    Args:
        study: The expanded study.
        path: The study file.
        trusted_names: The references that the user passed to `--trust`.

    Raises:
        InputError: A reference is neither trusted already nor in `trusted_names`.
    """
    scopes = (str(path.resolve()), sha256(path.read_bytes()).hexdigest())
    groups: list[list[Reference]] = []  # a group is trusted if any of its references is
    for settings in study.runs.values():
        for role, name in get_code_settings(settings).items():
            kwargs = settings.get("env_kwargs", {}) if role == "env" else {}
            groups.append([Reference(scope, name, kwargs) for scope in scopes])
        parent_config = None if "env" in settings else read_parent_config(settings)
        if parent_config is not None and parent_config.env is not None and parent_config.env.reference is not None:
            groups.append([parent_config.env.reference])
    untrusted_names = {group[0].name for group in groups if not any(reference.is_trusted for reference in group)}
    if missing_names := sorted(untrusted_names - set(trusted_names)):
        advice = f"to import it and call it with its env_kwargs, give --trust {' '.join(missing_names)}"
        raise InputError(f"{path} refers to untrusted code: {advice}")
    for group in groups:
        for reference in group:
            reference.record_trust()
