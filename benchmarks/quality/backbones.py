"""Runs one architecture of each timm family on non-square images, on the meta device.

python benchmarks/quality/backbones.py [ARCH ...]
"""

import re
import sys
from collections import Counter

import timm
import torch

from selftrain_det import UserError
from selftrain_det.backbones.pyramid import build_stages
from selftrain_det.config import get_default_config

STAGES = ["stage3", "stage4", "stage5"]
SIZES = (64, 96), (288, 160), (480, 640)


def list_families() -> list[str]:
    """A family is the architectures of one timm module whose names start with the same word."""
    families = {}
    for name in sorted(
        timm.list_models(), key=lambda x: (bool(re.search("large|giant|huge", x)), len(x))
    ):
        module = timm.models.model_entrypoint(name).__module__
        families.setdefault((module, re.match("[a-z]+", name)[0]), name)
    return sorted(families.values())


@torch.no_grad()
def check_architecture(arch: str) -> str:
    settings = get_default_config().MODEL
    settings.BACKBONE.ARCH = arch
    with torch.device("meta"):
        try:
            backbone = build_stages(settings, STAGES).eval()
        except UserError:
            return "rejected"
        for height, width in SIZES:
            outputs, shapes = backbone(torch.zeros(1, 3, height, width)), backbone.output_shape()
            for name, shape in shapes.items():
                expected = shape.channels, height // shape.stride, width // shape.stride
                assert outputs[name].shape[1:] == expected, f"{name} of {height} x {width}"
    return "passed"


def main() -> None:
    outcomes = Counter()
    for arch in sys.argv[1:] or list_families():
        try:
            outcome = check_architecture(arch)
        except Exception as error:
            outcome = f"failed: {error!r:.150}"
        outcomes[outcome.partition(":")[0]] += 1
        print(arch, outcome, flush=True)
    print(dict(outcomes))
    raise SystemExit(bool(outcomes["failed"]))


if __name__ == "__main__":
    main()
