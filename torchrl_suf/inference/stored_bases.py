"""A decorated run's base. One that came from files is copied into the run, which makes that self-contained."""

import pkgutil
import shutil
from pathlib import Path

from torchrl_suf.bases.adapters import OnnxModel
from torchrl_suf.core.storage import load_state, save_state, write_atomically
from torchrl_suf.core.trust import is_import_name
from torchrl_suf.errors import InputError
from torchrl_suf.policies.modules import Policy
from torchrl_suf.runs.directory import BASE_ONNX, BASE_RUN, Config, Run


def import_base(name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"the base {name} cannot be imported: {error}") from error


def copy_base(source: Path, base: object, run: Run) -> None:
    """`base` is what was loaded from `source`."""
    if isinstance(base, OnnxModel):
        write_atomically(run.path / BASE_ONNX, base.content)
        return
    assert isinstance(base, Policy)
    copy = Run(run.path / BASE_RUN)
    copy.path.mkdir()
    shutil.copyfile(Run(source).config, copy.config)
    policies = load_state(Run(source).checkpoint, only="policies")["policies"]
    save_state(copy.checkpoint, {"policies": policies | {"best": None, "last": base.module.state_dict()}})
    if (source / BASE_ONNX).exists():
        shutil.copyfile(source / BASE_ONNX, copy.path / BASE_ONNX)
    if (source / BASE_RUN).exists():
        shutil.copytree(source / BASE_RUN, copy.path / BASE_RUN)


def find_base(run: Run, config: Config, requested: object, may_import: bool = False) -> object:
    """The `requested` base, or the path of the run's copy, or else the trusted import that the run names."""
    reference = config.base_reference
    if isinstance(requested, str) and is_import_name(requested):
        base = import_base(requested)
        if reference is not None and requested == reference.name:
            reference.record_trust()
        return base
    if requested is not None or config.settings.base is None:
        return requested
    for name in (BASE_RUN, BASE_ONNX):
        if (run.path / name).exists():
            return run.path / name
    name = config.settings.base
    if not may_import or reference is None:
        raise InputError(f"the base of {run.path} was your own code ({name}): pass it again, as base=...")
    if not reference.is_trusted:
        advice = f"to import and call that, give --base {name}"
        raise InputError(f"the run names the code {name}, which you have not given for it: {advice}")
    return import_base(reference.name)
