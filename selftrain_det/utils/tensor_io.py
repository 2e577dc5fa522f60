"""Safe reading, atomic writing and key validation of weight files."""

import _codecs
import argparse
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import write_atomically

_ARRAY = np.zeros(1)
# The callables that pickled arrays and scalars use, under NumPy 1's names and NumPy 2's.
_ALLOWED_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": _codecs.encode,
} | {
    f"numpy.{core}.{name}": builder
    for core in ("core", "_core")
    for name, builder in (
        ("multiarray._reconstruct", _ARRAY.__reduce__()[0]),
        ("multiarray.scalar", _ARRAY[0].__reduce__()[0]),
        ("numeric._frombuffer", _ARRAY.__reduce_ex__(5)[0]),
    )
}
_NUMBER_TYPES = [type(np.dtype(code)) for code in "?bBhilqefd"]


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return _ALLOWED_GLOBALS[f"{module}.{name}"]


def read_tensor_file(path: Path) -> dict[str, Any]:
    """Read the dictionary in a .safetensors, .pkl or torch file without executing code."""
    if not path.is_file():
        raise UserError(f"There is no weights file {path}. Check the path.")
    try:
        content = _load_by_suffix(path)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is corrupt, or contains objects that could run code when loaded, so it is "
            "unsafe. If you trust it, save its tensors alone with torch.save."
        ) from error
    except Exception as error:  # A corrupt archive raises many exception types.
        raise UserError(
            f"{path} is corrupt or not a weights file ({error!s:.80}). Copy or download it again."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} contains no named weights. Save the model's state_dict().")
    return content


def _load_by_suffix(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".pkl":
        with path.open("rb") as file:
            return _RestrictedUnpickler(file, encoding="latin1").load()
    allowed = [(builder, name) for name, builder in _ALLOWED_GLOBALS.items() if "numpy" in name]
    # timm's and DINO's training scripts save their arguments with the weights.
    safe_globals: list[Any] = [*allowed, *_NUMBER_TYPES, argparse.Namespace]
    with torch.serialization.safe_globals(safe_globals), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True)


def write_tensor_file(path: Path, content: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch.save reports a full disk as an archive error; raise the original OSError.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def require_matching_keys(model: nn.Module, weights: Mapping[str, Any], summary: str) -> None:
    """Raise UserError, starting with `summary`, on missing, unexpected or mis-shaped weights."""
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    mismatches = {
        "Missing": [
            k for k in shapes if k not in weights and not k.endswith("num_batches_tracked")
        ],
        "Unexpected": [key for key in weights if key not in shapes],
        "Shape mismatch": [
            k for k in shapes if k in weights and getattr(weights[k], "shape", 0) != shapes[k]
        ],
    }
    lines = [
        f"  {name}: {format_truncated_list(keys)}" for name, keys in mismatches.items() if keys
    ]
    if lines:
        remedy = "Use weights of this architecture, or change the config to match them."
        raise UserError("\n".join([f"{summary}. Its keys differ:", *lines, remedy]))
