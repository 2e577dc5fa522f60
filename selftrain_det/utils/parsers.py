"""Parsers for users' text files, with size limits and errors that name the file."""

import gc
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from selftrain_det.utils.errors import UserError

MAX_JSON_BYTES = 8 * 2**30
MAX_LIST_BYTES = 2 * 2**30
MAX_TABLE_BYTES = 2**30
MAX_SMALL_FILE_BYTES = 32 * 2**20

# Detectron2's own RetinaNet configs compute their anchors with `eval`. Nothing is ever evaluated.
_ZOO_ANCHORS = "[[x, x * 2**(1.0/3), x * 2**(2.0/3) ] for x in [32, 64, 128, 256, 512 ]]"


class _SafeLoader(yaml.SafeLoader):
    def construct_zoo_anchors(self, node: Any) -> Any:
        if self.construct_sequence(node) != [_ZOO_ANCHORS]:
            return self.construct_undefined(node)
        return [[size * 2 ** (third / 3) for third in range(3)] for size in (32, 64, 128, 256, 512)]


_SafeLoader.add_constructor(
    "tag:yaml.org,2002:python/object/apply:eval", _SafeLoader.construct_zoo_anchors
)


def _parse_file(path: Path, file_format: str, limit: int, parser: Callable[[bytes], Any]) -> Any:
    try:
        if path.stat().st_size > limit:
            raise UserError(
                f"{path} is larger than the limit of {limit // 2**20} MiB for {file_format}. "
                "Split it, or check that it is the right file."
            )
        return parser(path.read_bytes())
    except RecursionError:
        raise UserError(
            f"{path} is nested past the limit for {file_format}. Check that it is the right file."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, LookupError, yaml.YAMLError, ElementTree.ParseError) as error:
        raise UserError(
            f"{path} is not valid {file_format}: {error}\nFix it, or save it again as UTF-8."
        ) from None


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Collection would double the time to allocate millions of small objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_json(path: Path) -> Any:
    with pause_garbage_collection():
        return _parse_file(path, "JSON", MAX_JSON_BYTES, json.loads)


def parse_yaml(path: Path, *, as_text: bool = False) -> Any:
    """With `as_text`, every value stays a string, so that a class named `no` is not False."""
    loader = yaml.BaseLoader if as_text else _SafeLoader
    return _parse_file(path, "plain YAML", MAX_SMALL_FILE_BYTES, lambda raw: yaml.load(raw, loader))


def parse_xml(path: Path, limit: int = MAX_SMALL_FILE_BYTES) -> ElementTree.Element:
    return _parse_file(path, "XML", limit, lambda raw: ElementTree.fromstring(raw.lstrip()))


def parse_text(path: Path, limit: int = MAX_TABLE_BYTES) -> str:
    return _parse_file(path, "UTF-8 text", limit, lambda raw: raw.decode("utf-8-sig"))


def parse_lines(path: Path, limit: int = MAX_LIST_BYTES) -> list[str]:
    """The stripped lines of a text file, blank ones included."""
    return [line.strip() for line in parse_text(path, limit).splitlines()]
