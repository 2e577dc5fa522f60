"""The registry of config keys, and access to a config by dotted key."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import Any

from detectron2.config import CfgNode, get_cfg

from selftrain_det.config.schema import Config
from selftrain_det.config.schema.base import Requires, Section

# Bounds what a few lines of YAML aliases can expand to.
_MAX_KEY_COUNT = 100_000


@dataclass(frozen=True)
class Key:
    annotation: object
    """The type, with its constraints."""
    default: object
    description: str
    requires: Requires | None


KEYS: dict[str, Key] = {}
"""The declared keys, by dotted name."""


def register_keys(prefix: str, section: type[Section]) -> None:
    """Declare the fields of `section` as config keys under `prefix`, such as "MODEL.MY_HEAD"."""
    for field_name, field in section.model_fields.items():
        name = f"{prefix}.{field_name}".lstrip(".")
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            register_keys(name, field.annotation)
        elif field.is_required() or (name in KEYS and KEYS[name].default != field.default):
            raise ValueError(f"The config key {name} must have exactly one default.")
        else:
            requires = next((item for item in field.metadata if isinstance(item, Requires)), None)
            description = " ".join((field.description or "").split())
            KEYS[name] = Key(field.rebuild_annotation(), field.default, description, requires)


register_keys("", Config)


def get_default_config() -> Config:
    """Detectron2's default config, with the declared keys at their defaults."""
    cfg = get_cfg()
    for name, key in KEYS.items():
        set_value(cfg, name, deepcopy(key.default))
    return cfg


def flatten(node: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Convert {"A": {"B": 1}} to {"A.B": 1}."""

    def walk(branch: Any, prefix: str) -> Iterator[tuple[str, object]]:
        for key, value in branch.items():
            if isinstance(value, Mapping):
                yield from walk(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", value

    return dict(islice(walk(node, ""), _MAX_KEY_COUNT))


def set_value(cfg: CfgNode, key: str, value: object) -> None:
    """Set a dotted key, creating its sections."""
    *sections, leaf = key.split(".")
    reduce(lambda node, name: node.setdefault(name, CfgNode()), sections, cfg)[leaf] = value
