"""Looks up methods by name, and registers new ones."""

from dataclasses import fields
from functools import cache
from importlib.metadata import entry_points

from torchrl_suf.config.settings import DecorateSettings, FinetuneSettings
from torchrl_suf.errors import InputError
from torchrl_suf.methods.builtin_methods import BACKBONES, DECORATE, FINETUNE
from torchrl_suf.methods.presets import DecorateMethod, FinetuneMethod, Method
from torchrl_suf.methods.specs import AlgorithmSpec, MethodSettings

ENTRY_POINTS = "torchrl_suf.methods"
_finetune_methods, _decorate_methods = dict(FINETUNE), dict(DECORATE)


def register_method(name: str, method: Method | FinetuneMethod | DecorateMethod) -> None:
    """Makes `method=name` select `method` in this process."""
    if isinstance(method, Method):
        if isinstance(method.backbones, str):
            raise InputError(f"the backbones of {name} must be a list, as in [{method.backbones!r}]")
        if name in DECORATE:
            raise InputError(f"decorate already has a method {name}")
        source = (method.summary, method.paper)
        register_method(name, FinetuneMethod(*source, dict.fromkeys(method.backbones, method.algorithm)))
        register_method(name, DecorateMethod(*source, method.algorithm, method.adapter, dataset="optional"))
    elif isinstance(method, FinetuneMethod):
        if not (method.online and method.online.keys() <= BACKBONES.keys()):
            raise InputError(f"the backbones of {name} must be among {', '.join(BACKBONES)}")
        for algorithm_class in method.online.values():
            _require_valid(name, "finetune", AlgorithmSpec(algorithm_class, presets=method.defaults))
        _finetune_methods[name] = method
    elif isinstance(method, DecorateMethod):
        _require_valid(name, "decorate", AlgorithmSpec(method.algorithm, method.adapter, method.defaults))
        _decorate_methods[name] = method
    else:
        raise InputError(f"{name} must be a Method, a FinetuneMethod or a DecorateMethod, not {type(method).__name__}")


def list_methods() -> dict[str, dict[str, FinetuneMethod | DecorateMethod]]:
    """The methods of `finetune` and of `decorate`, by name."""
    _register_installed()
    return {"finetune": {**_finetune_methods}, "decorate": {**_decorate_methods}}


def find_finetune_method(name: str) -> FinetuneMethod:
    return _find_method(_finetune_methods, name)


def find_decorate_method(name: str) -> DecorateMethod:
    return _find_method(_decorate_methods, name)


def find_specs(settings: MethodSettings) -> dict[str, AlgorithmSpec]:
    """The algorithm of each phase of a run: `"online"`, and `"pretrain"` if it has a backbone."""
    if isinstance(settings, DecorateSettings):
        residual = find_decorate_method(settings.method)
        return {"online": AlgorithmSpec(residual.algorithm, residual.adapter, residual.defaults)}
    method = find_finetune_method(settings.method)
    name = settings.backbone or method.default_backbone
    if name not in method.online:
        raise InputError(f"the backbone of {settings.method} must be one of {', '.join(method.online)}, not {name}")
    backbone = BACKBONES[name]
    pretrain = (
        {"pretrain": AlgorithmSpec(backbone.offline, presets=backbone.defaults, phase="pretrain")}
        if backbone.offline
        else {}
    )
    return pretrain | {"online": AlgorithmSpec(method.online[name], presets={**backbone.defaults, **method.defaults})}


def _find_method[Found](methods: dict[str, Found], name: str) -> Found:
    if name not in methods:
        _register_installed()
    if name not in methods:
        raise InputError(f"method must be one of {', '.join(methods)}, not {name!r}; register a custom one first")
    return methods[name]


def _require_valid(name: str, command: str, spec: AlgorithmSpec) -> None:
    if name in (FINETUNE if command == "finetune" else DECORATE):
        raise InputError(f"{command} already has a method {name}")
    flags = fields(FinetuneSettings) if command == "finetune" else ()
    if unknown_names := spec.presets.keys() - {each.name for each in (*fields(spec.config_class), *flags)}:
        raise InputError(f"the defaults of {name} are not fields of its config: {', '.join(sorted(unknown_names))}")


@cache
def _register_installed() -> None:
    for entry in entry_points(group=ENTRY_POINTS):
        register_method(entry.name, entry.load())
