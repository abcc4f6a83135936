"""Upgrades the content of a stored `config.json` to the current format, without changing how its run trains."""

import json
from hashlib import sha256

from torchrl_suf.core.storage import FORMAT_VERSION

FORMAT_1_TIME_LIMIT = 10_000  # at which format-1 runs truncated an environment that declared no limit

type StoredConfig = dict[str, object]


def migrate_config(stored: StoredConfig) -> StoredConfig:
    for version in range(int(str(stored["format_version"])), FORMAT_VERSION):
        stored = MIGRATIONS[version](stored)
    return stored


def _migrate_from_format_1(stored: StoredConfig) -> StoredConfig:
    run_id = sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:32]
    versions = {"original_format_version": 1, "dataset_format_version": 1}
    added: StoredConfig = {**versions, "run_id": run_id, "success_at": "any"}
    if stored["command"] == "decorate":
        added["critic_blocks"] = 0
    if stored.get("backbone") in ("cql", "cal-ql"):
        added["cql_units"] = "scaled"
    return stored | added


MIGRATIONS = {1: _migrate_from_format_1}
