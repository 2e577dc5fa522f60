"""Lets Detectron2 0.6 be imported with torch 2.16 and later."""

import importlib

import torch


def import_detectron2() -> None:
    """Import the modules that use `torch.jit.script`, with the identity if it is missing."""
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda scripted: scripted  # type: ignore[assignment]
        try:
            importlib.import_module("detectron2.modeling")
        finally:
            del torch.jit.script
