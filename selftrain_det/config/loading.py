"""Loads config files and overrides without running any code from them."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import detectron2
import yaml
from detectron2.config import CfgNode

from selftrain_det.config import model_zoo
from selftrain_det.config.keys import flatten, get_default_config, set_value
from selftrain_det.config.scaling import scale_schedule
from selftrain_det.config.schema import Config
from selftrain_det.config.validation import (
    explain_no_effect,
    get_upstream_defaults,
    validate_config,
)
from selftrain_det.config.values import convert_value
from selftrain_det.utils.errors import UserError, format_suggestions
from selftrain_det.utils.parsers import parse_yaml
from selftrain_det.utils.run_files import PLAN_FILE, RUN_RECORD_FILE

type Overrides = Sequence[object] | Mapping[str, object]
"""KEY VALUE KEY VALUE ..., as on the command line, or a mapping."""

_MAX_BASE_DEPTH = 20


class _Layer(NamedTuple):
    source: str
    values: dict[str, Any]
    is_saved: bool = False
    """A run wrote it, so it may state keys that have no effect."""


def get_shipped_config_directory() -> Path:
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Resolve a path relative to `directory`, or else a name among our configs or Detectron2's."""
    shipped = get_shipped_config_directory()
    shipped_name = str(name).removeprefix("configs/").removesuffix(".yaml") + ".yaml"
    zoo = Path(detectron2.__file__).parent / "model_zoo/configs"
    zoo_path = zoo / shipped_name.removeprefix("detectron2://")
    for path in (directory / Path(name).expanduser(), shipped / shipped_name, zoo_path):
        if path.is_file():
            return path
    names = [str(path.relative_to(shipped)) for path in shipped.rglob("*.yaml")]
    raise UserError(
        f"There is no config file {name}.{format_suggestions(shipped_name, names)} "
        f"The shipped ones are in {shipped}."
    )


def read_config(source: str | Path | CfgNode, overrides: Overrides = ()) -> Config:
    """Read and validate a user's config. Each file and the overrides scale the schedule in turn.

    A key that a layer sets without effect is rejected. One that a later layer disables is reset.
    """
    if isinstance(source, CfgNode):
        layers = [_Layer("the CfgNode", flatten(source))]
    else:
        layers = _read_layers(find_config(source))
    override_layer = _Layer("the overrides", parse_overrides(overrides))
    is_upstream = model_zoo.is_upstream_config(layers[0].values)
    layers = _translate_layers(layers, override_layer) if is_upstream else [*layers, override_layer]
    cfg = get_default_config()
    defaults, unused_keys = flatten(cfg), dict[str, str]()
    for layer in layers:
        previous = cfg.clone()
        _apply_layer(cfg, layer)
        scale_schedule(cfg, previous, fixed_keys=layer.values)
        for key, value in flatten(cfg).items():
            if value == defaults.get(key) or not explain_no_effect(cfg, key):
                unused_keys.pop(key, None)
            elif key in layer.values and not layer.is_saved:
                unused_keys[key] = layer.source
    for key, origin in unused_keys.items():
        raise UserError(f"{key} (in {origin}) has no effect: {explain_no_effect(cfg, key)}.")
    validate_config(cfg)
    return reset_unused_keys(cfg)


def _translate_layers(files: list[_Layer], overrides: _Layer) -> list[_Layer]:
    """Merge the leading upstream files as Detectron2 does, with no scaling between them."""
    upstream = list(takewhile(lambda layer: not model_zoo.has_own_keys(layer.values), files))
    declared = {key: value for layer in upstream for key, value in layer.values.items()}
    values = model_zoo.translate_config(declared, source := upstream[-1].source)
    state, later = dict(values), [*files[len(upstream) :], overrides]
    return [
        _Layer(source, values, is_saved=True),
        *(x._replace(values=model_zoo.translate_overrides(x.values, state)) for x in later),
    ]


def read_own_settings(name: str) -> dict[str, Any]:
    """The keys that a config file sets itself, and not through its `_BASE_`."""
    return _read_layers(find_config(name))[-1].values


def read_model_config(path: Path) -> Config:
    """Read the config of a model file: ours, or an upstream Detectron2 one of any release."""
    return _merge_model_layers([layer.values for layer in _read_layers(path)])


def parse_model_config(text: str) -> Config:
    return _merge_model_layers([flatten(yaml.safe_load(text))])


def _merge_model_layers(layers: Sequence[Mapping[str, Any]]) -> Config:
    """A key that no layer has gets the value that a model without that key was trained with."""
    cfg = get_default_config()
    for key, value in get_upstream_defaults().items():
        set_value(cfg, key, value)
    cfg = cfg.clone()
    cfg.SOLVER.AMP.ENABLED, cfg.INPUT.INTENSITY_RANGE = True, ("dtype",)
    defaults = flatten(cfg)
    for values in layers:
        is_upstream = "MODEL.BACKBONE.ARCH" not in values
        for key, value in values.items():
            if not is_upstream or key.startswith(("MODEL.", "INPUT.", "TEST.", "DATASETS.")):
                if key in defaults:
                    value = convert_value(key, value, defaults[key], check_range=False)
                set_value(cfg, key, value)
    return cfg


def with_overrides(cfg: Config, overrides: Overrides) -> Config:
    """A copy of `cfg` in which these keys, and no others, have new values."""
    cfg = cfg.clone()
    _apply_layer(cfg, _Layer("the overrides", parse_overrides(overrides)))
    return cfg


def reset_unused_keys(cfg: Config) -> Config:
    """A copy of `cfg` in which each key that has no effect has its default."""
    defaults = flatten(get_default_config())
    return with_overrides(cfg, {k: v for k, v in defaults.items() if explain_no_effect(cfg, k)})


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return flatten(overrides)
    if len(overrides) % 2:
        raise UserError(f"Overrides must be pairs of KEY VALUE: {' '.join(map(str, overrides))}")
    return dict(zip(map(str, overrides[::2]), overrides[1::2], strict=True))


def _read_layers(path: Path) -> list[_Layer]:
    """The file and its chain of `_BASE_` files, the deepest first."""
    layers: list[_Layer] = []
    while len(layers) < _MAX_BASE_DEPTH:
        document = parse_yaml(path) or {}
        if not isinstance(document, dict):
            raise UserError(f"{path} is not a config: it must map keys to values.")
        base, values = document.pop("_BASE_", None), flatten(document)
        is_plan = path.name == PLAN_FILE and path.with_name(RUN_RECORD_FILE).exists()
        layers.insert(0, _Layer(str(path), values, is_plan or _is_complete(values)))
        if not isinstance(base, str):
            return layers
        path = find_config(base, path.parent)
    raise UserError(f"The _BASE_ files of {path} form a cycle. Remove one link.")


def _is_complete(values: Mapping[str, object]) -> bool:
    return values.keys() >= get_upstream_defaults().keys()


def _apply_layer(cfg: Config, layer: _Layer) -> None:
    known = flatten(cfg) | flatten(get_default_config())
    for key, value in layer.values.items():
        if key in known:
            value = convert_value(key, value, known[key])
        # As in Detectron2, code may add keys to a CfgNode. A near miss of a known key is a typo.
        elif not _is_complete(layer.values) or get_close_matches(key, known, cutoff=0.93):
            raise UserError(
                f"There is no config key {key} (in {layer.source}).{format_suggestions(key, known)}"
            )
        set_value(cfg, key, value)
