"""The current version of each stored format, and the steps that upgrade older documents."""

from collections.abc import Callable
from typing import Any, Literal

from selftrain_det.utils.errors import require_format_version

type Document = dict[str, Any]
type FormatName = Literal["model", "checkpoint", "network", "label_store", "run_record"]

_INPUT_NAMES_V0 = {
    "the labelled set": "labeled",
    "the validation set": "validation",
    "the pool": "unlabeled",
    "the given teacher": "teacher",
    "the file of starting weights": "initial_weights",
    "the images": "images",
    "the test set": "test_images",
    "the budget or an override": "request",
}


def _separate_inputs_from_settings(record: Document) -> Document:
    settings = {key: value for key, value in record.items() if key not in _INPUT_NAMES_V0}
    return {
        "settings": settings | {"INPUT.INTENSITY_RANGE": ["dtype"]},
        "split_method": "uniform",
        "inputs": {new: record[old] for old, new in _INPUT_NAMES_V0.items() if old in record},
    }


def _state_implicit_settings(manifest: Document) -> Document:
    settings = manifest["settings"]
    implicit = {"box_voting": bool(settings.get("box_voting")), "intensity_range": ["dtype"]}
    return manifest | {"settings": settings | implicit, "relative_root": manifest["root"]}


FORMAT_VERSIONS: dict[FormatName, int] = {
    "model": 1,
    "checkpoint": 1,
    "network": 1,
    "label_store": 2,
    "run_record": 1,
}
# Each step upgrades from this version to the next. A document that states none has version 0.
_MIGRATIONS: dict[tuple[FormatName, int], Callable[[Document], Document]] = {
    ("label_store", 1): _state_implicit_settings,
    ("run_record", 0): _separate_inputs_from_settings,
}


def migrate(name: FormatName, document: Document, source: object) -> Document:
    """Upgrade `document` in memory. Raise `UserError` if a later release wrote `source`."""
    version = document.get("format_version", 0)
    require_format_version(version, FORMAT_VERSIONS[name], source)
    for step in range(version, FORMAT_VERSIONS[name]):
        if migration := _MIGRATIONS.get((name, step)):
            document = migration(document)
    return add_format_version(name, document)


def add_format_version(name: FormatName, document: Document) -> Document:
    return document | {"format_version": FORMAT_VERSIONS[name]}
