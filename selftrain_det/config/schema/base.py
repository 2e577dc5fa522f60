"""The base class of config sections, and the value types that keys share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

type Fraction = Annotated[float, Field(ge=0, le=1)]
type PositiveFraction = Annotated[float, Field(gt=0, le=1)]
type ProperFraction = Annotated[float, Field(ge=0, lt=1)]
type PositiveInt = Annotated[int, Field(ge=1)]
type ImageSize = Annotated[int, Field(ge=32, le=16384)]
type Names = tuple[str, ...]


class Section(BaseModel):
    """Declares config keys: each field has a type with its range, a default and a docstring.

    A field whose type is a `Section` is a subsection. Sections are never instantiated: they are
    the static types of the nodes of a Detectron2 `CfgNode`.
    """

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)


@dataclass(frozen=True)
class Requires:
    """`Annotated` metadata of a key that has an effect only if `is_met(cfg)` is true."""

    description: str
    is_met: Callable[[Any], object]
