"""The `export` command."""

import json
import logging
import os
from pathlib import Path

from torchrl_suf.bases.adapters import OnnxModel
from torchrl_suf.bases.chunks import MidpointPolicy
from torchrl_suf.config.settings import ExportSettings
from torchrl_suf.config.validation import create_settings
from torchrl_suf.core.storage import write_atomically
from torchrl_suf.errors import (
    PYTHON_OBJECT_PLACEHOLDER,
    InputError,
    format_exception,
    import_extra,
    require_new_directory,
)
from torchrl_suf.exporters import graphs
from torchrl_suf.exporters.formats import serialize_graph
from torchrl_suf.inference.policy_loader import load_policy, open_base
from torchrl_suf.inference.stored_bases import find_base
from torchrl_suf.methods.registry import find_decorate_method
from torchrl_suf.methods.tunable_base import BaseNetwork
from torchrl_suf.networks import Networks
from torchrl_suf.policies.modules import DecoratedPolicy, Policy
from torchrl_suf.runs.directory import Config, Run

logger = logging.getLogger(__name__)


def export(
    run: str | os.PathLike[str], *, networks: Networks | None = None, base: object = None, **keywords: object
) -> Path:
    """Write the policy of a run as ONNX and `torch.export` files, which run without this package.

    Args:
        run: The run directory.
        networks: The custom networks that the run was trained with, if any.
        base: The base policy, if the run decorated a Python object.
        **keywords: The fields of `ExportSettings`.

    Returns:
        The output directory. Its `export.json` describes the inputs and the output of each graph.

    Raises:
        InputError: The output directory is not empty, the `onnx` extra is missing, or the policy cannot be traced.
    """
    settings = create_settings(ExportSettings, run=Path(run), **keywords)
    run = Run.open(settings.run)
    config, output_directory = run.read_config(), settings.out or run.path / "export"
    require_new_directory(output_directory)
    for module_name in ("onnxscript", "onnxruntime"):
        import_extra(module_name, "export", "onnx")
    if config.command == "decorate":
        base = _load_base(run, config, base)
    policy = load_policy(run, settings.which, networks=networks, base=base)
    files, manifest = {"base.onnx": base.content} if isinstance(base, OnnxModel) else {}, {}
    for name, graph in _build_graphs(policy, base, config).items():
        try:
            contents, manifest[name] = serialize_graph(graph)
        except Exception as error:  # the exporters' errors have no common base class
            if name != "base":
                raise InputError(f"the {name} cannot be exported: {format_exception(error)}") from error
            logger.warning("the base cannot be exported, so run it yourself: %s", format_exception(error))
            break
        files |= {name + suffix: content for suffix, content in contents.items()}
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, content in (files | {"export.json": json.dumps(manifest, indent=2).encode()}).items():
        write_atomically(output_directory / name, content)
    return output_directory


def _is_base_tuned(config: Config) -> bool:
    return find_decorate_method(config.settings.method).adapter.input_mode == "history"


def _load_base(run: Run, config: Config, base: object) -> object:
    """Substitute a placeholder for a missing Python base, if the residual reads only the base's action."""
    needs_base = config.settings.features or _is_base_tuned(config)
    if base is None and config.settings.base == PYTHON_OBJECT_PLACEHOLDER and not needs_base:
        return MidpointPolicy(config.spaces.action_range.center)
    return open_base(find_base(run, config, base, may_import=True))


def _build_graphs(policy: Policy, base: object, config: Config) -> dict[str, graphs.Graph]:
    """Return the graphs by file stem. `export` stops if `base` fails, so only graphs that contain it follow it."""
    history, spaces = getattr(config.settings, "history", None), config.spaces
    if not isinstance(policy, DecoratedPolicy):
        graph = graphs.build_policy_graph(policy, spaces)
        assert graph is not None  # the policies of finetune and imitate always have one
        return {"policy": graph}
    if _is_base_tuned(config):
        return {"policy": graphs.build_tuned_base_graph(policy, config, BaseNetwork(base, spaces, history).history)}
    residual = graphs.build_residual_graph(policy, config)
    if base is None:
        return {"policy": graphs.compose_graphs(graphs.build_midpoint_graph(spaces), residual)}
    if (base_graph := graphs.build_policy_graph(base, spaces, history)) is None:
        logger.info("the base is not a stateless torch module: run it yourself, and pass its action to the residual")
        return {"residual": residual}
    # A per-step residual on a chunked base is stateful: the caller must store the chunk between calls.
    if policy.inputs.is_per_step and (config.residual_sizes or {})["chunk_length"] > 1:
        return {"residual": residual, "base": base_graph}
    return {"residual": residual, "base": base_graph, "policy": graphs.compose_graphs(base_graph, residual)}
