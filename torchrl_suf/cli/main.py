"""Parses the command line, calls the matching library function and prints its result."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, make_dataclass
from typing import Annotated, get_origin, get_type_hints

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

import torchrl_suf
from torchrl_suf.config import settings
from torchrl_suf.config.validation import validate_settings
from torchrl_suf.errors import InputError, TrainingError

PROGRAM = "torchrl-suf"
MAX_PRINTED_NUMBERS = 12  # per list
PRINTED_SUMMARY_KEYS = (
    *(f"{policy}_return" for policy in ("base", "initial", "final", "best")),
    *(f"{policy}_success" for policy in ("base", "initial", "collecting", "final", "best")),
    *("ncd", "env_steps", "seconds_to_act_p99", "selected_policy", "selection_reason"),
)
# Without FlagConversionOff, DisallowNone would replace `--layer-norm True` with `--layer-norm`.
UNSET_DEFAULT_MARKERS = (tyro.conf.DisallowNone, tyro.conf.FlagConversionOff, tyro.conf.arg(help_behavior_hint=""))


@dataclass(frozen=True, kw_only=True)
class JsonFlag:
    """The option of the commands that print a dictionary."""

    json: bool = False
    """Print the result as JSON."""


COMMANDS: dict[str, tuple[type, ...]] = {
    "demo": (settings.DemoSettings,),
    **{name: (settings_class,) for name, settings_class in settings.TRAINING_COMMANDS.items()},
    "resume": (settings.ResumeSettings,),
    "evaluate": (JsonFlag, settings.EvaluateSettings),
    "collect": (settings.CollectSettings,),
    "inspect": (JsonFlag, settings.InspectSettings),
    "sweep": (settings.SweepSettings,),
    "report": (settings.ReportSettings,),
    "export": (settings.ExportSettings,),
    "methods": (settings.MethodsSettings,),
}


def main(args: Sequence[str] | None = None) -> int:
    """Run the `torchrl-suf` command.

    Args:
        args: The command-line arguments. Default: `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 if the command failed, 2 for invalid input and 130 after an interrupt.
    """
    if list(sys.argv[1:] if args is None else args) == ["--version"]:
        from importlib.metadata import version

        print(PROGRAM, version(PROGRAM))
        return 0
    os.environ.setdefault("RL_LOGGING_LEVEL", "WARNING")  # TorchRL logs each allocation otherwise
    sys.path.append("")  # resolves `module:name` in the working directory, as `python -m` does
    logger, handler = logging.getLogger("torchrl_suf"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        print(_run_command(validate_settings(parse_arguments(args))))
    except (InputError, TrainingError, OSError, MemoryError) as error:
        print("error:", " ".join(str(error).split()) or "out of memory", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def _create_flags_class(command: str, bases: tuple[type, ...]) -> type:
    """Subclass the settings of `command` so that `--help` shows neither `None` nor `()` as a default or a choice."""
    hints = get_type_hints(bases[-1], include_extras=True)
    unset_fields = [
        (field.name, Annotated[hints[field.name], *UNSET_DEFAULT_MARKERS], field.default)
        for field in fields(bases[-1])
        if field.default in (None, (), MISSING) and field.default_factory is MISSING
    ]
    namespace = {"__doc__": bases[-1].__doc__}
    return make_dataclass(command, unset_fields, bases=bases, namespace=namespace, frozen=True, kw_only=True)


def _create_json_constructor(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if get_origin(info.type) is not dict:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda tokens: json.loads(tokens[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def parse_arguments(args: Sequence[str] | None) -> object:
    """Return the settings of the subcommand in `args`, as an instance of a class that is named after it."""
    registry = ConstructorRegistry()
    registry.primitive_rule(_create_json_constructor)
    return tyro.extras.subcommand_cli_from_dict(
        {command: _create_flags_class(command, bases) for command, bases in COMMANDS.items()},
        prog=PROGRAM,
        description=f"{torchrl_suf.__doc__} `{PROGRAM} --version` prints the version.",
        args=args,
        registry=registry,
    )


def _run_command(flags: object) -> str:
    """Run the subcommand and return the text to print."""
    command, keywords = type(flags).__name__, dict(vars(flags))
    match command:
        case "evaluate" | "inspect":
            as_json = keywords.pop("json")
            result = getattr(torchrl_suf, command)(**keywords)
            return json.dumps(result) if as_json else _format_table(result)
        case "collect" | "export" | "report":
            return f"wrote {getattr(torchrl_suf, command)(*keywords.pop('directories', ()), **keywords)}"
        case "sweep":
            sweep = torchrl_suf.sweep(**keywords)
            for run_directory, cause in sweep.failed.items():
                print(f"{run_directory.name}: {cause}", file=sys.stderr)
            if sweep.failed:
                counts = f"{len(sweep.failed)} failed and {len(sweep.finished)} finished"
                raise TrainingError(f"{counts}; see {sweep.folder / 'jobs'}")
            return f"finished all {len(sweep.finished)} in {sweep.folder}"
        case "methods":
            return _format_methods()
        case "demo":
            from torchrl_suf.commands.demo import demo

            run = demo(**keywords)
        case _:
            run = getattr(torchrl_suf, command)(**keywords)
    summary = run.summary
    printed_values = {key: summary[key] for key in PRINTED_SUMMARY_KEYS if key in summary}
    return _format_table(printed_values | {"curve": run.path / "curve.png"})


def _format_methods() -> str:
    from torchrl_suf.methods import list_methods

    return "\n".join(
        f"{command:10}{name:18}{method.summary} ({method.paper})"
        for command, methods in list_methods().items()
        for name, method in methods.items()
    )


def _format_table(values: Mapping[str, object]) -> str:
    return "\n".join(f"{name:20}{_format_cell(value)}" for name, value in values.items())


def _format_cell(value: object) -> str:
    if isinstance(value, list) and value and isinstance(value[0], str):
        return f"\n{'':20}".join(value)
    if isinstance(value, list):
        numbers = " ".join(f"{number:.3g}" for number in value[:MAX_PRINTED_NUMBERS])
        return numbers + " ..." * (len(value) > MAX_PRINTED_NUMBERS) or "none"
    return f"{value:.6g}" if isinstance(value, float) else "none" if value is None else str(value)
