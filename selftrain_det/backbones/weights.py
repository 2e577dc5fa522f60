"""Initial backbone weights and their input normalization."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import timm
from huggingface_hub import constants as hub_constants
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from selftrain_det.config import Config
from selftrain_det.config.schema.model import IMAGENET_MEAN, IMAGENET_STD
from selftrain_det.utils.errors import (
    DownloadError,
    UserError,
    format_suggestions,
    format_truncated_list,
    require_format_version,
)
from selftrain_det.utils.file_io import write_atomically
from selftrain_det.utils.tensor_io import read_tensor_file, require_matching_keys

FORMAT_VERSION = 1
# Tags are explicit: timm's default for EfficientNets is Noisy Student, which is `imagenet++`.
_TAGS = {"imagenet": ("aa_in1k", "a1_in1k", "ra_in1k"), "imagenet++": ("ns_jft_in1k",)}
# Backbone key prefixes of published checkpoints: MoCo v1-v2, MoCo v3, SimCLR ports, DINO, DDP.
_PREFIXES = ("", "encoder_q.", "base_encoder.", "encoder.", "backbone.", "convnet.", "model.")
# The entries of a training checkpoint that hold weights. The moving averages are the better ones.
_WEIGHT_ENTRIES = ("state_dict_ema", "teacher", "state_dict", "model")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".tar", ".bin", ".pkl")


def require_architecture(arch: str) -> None:
    if arch not in timm.list_models():
        hint = " Give the tag in MODEL.BACKBONE.INIT." if "." in arch else ""
        raise UserError(
            f"MODEL.BACKBONE.ARCH is {arch!r}, which is not a timm architecture."
            f"{format_suggestions(arch, timm.list_models())}{hint}"
        )


def is_weights_file(init: str) -> bool:
    return "/" in init or init.endswith(_FILE_SUFFIXES) or Path(init).is_file()


def resolve_timm_name(arch: str, init: str) -> str:
    """Resolve `init` to a timm model name with a pretrained tag."""
    require_architecture(arch)
    all_names = timm.list_pretrained()
    arch_names = [name for name in all_names if name.split(".")[0] == arch]
    if init in arch_names:
        return init
    if init not in _TAGS:
        init_arch = init.split(".")[0]
        hint = f" For {init}, set MODEL.BACKBONE.ARCH {init_arch}." if init in all_names else ""
        raise UserError(
            f"MODEL.BACKBONE.INIT is {init!r}, which names no weights for {arch}.{hint} Choose "
            "random, imagenet, imagenet++, a backbone file, or one of: "
            f"{format_truncated_list(arch_names, 30)}."
        )
    if name := _find_tagged_name(arch, init, arch_names):
        return name
    if init == "imagenet":
        raise UserError(
            f"{arch} has no weights trained on ImageNet-1k alone. Use resnet50 or "
            "tf_efficientnet_b0, or set MODEL.BACKBONE.INIT to one of its weights: "
            f"{format_truncated_list(arch_names) or 'none'}."
        )
    supported_archs = [name.split(".")[0] for name in all_names if name.endswith(_TAGS[init])]
    raise UserError(
        f"{arch} has no {init} (Noisy Student) weights. These have: {', '.join(supported_archs)}. "
        "Set MODEL.BACKBONE.ARCH to one of them, or choose another MODEL.BACKBONE.INIT."
    )


def _find_tagged_name(arch: str, init: str, arch_names: list[str]) -> str | None:
    candidates = [f"{arch}.{tag}" for tag in _TAGS[init]]
    if init == "imagenet":
        extra_data = ("_ft_", "jft", "ssl", "swsl", "dist", "in12k", "in21k", "in22k")
        in1k_names = [name for name in arch_names if name.endswith("in1k")]
        candidates += [name for name in in1k_names if not any(m in name for m in extra_data)]
    return next((name for name in candidates if name in arch_names), None)


def get_normalization(arch: str, init: str) -> tuple[list[float], list[float]] | None:
    """Return the pixel mean and standard deviation (0 to 255) that `init` declares, if any."""
    if init == "random":
        return None
    if is_weights_file(init):
        metadata = _read_file_metadata(init)
        if "mean" not in metadata:
            return None
        return json.loads(metadata["mean"]), json.loads(metadata["std"])
    pretrained_cfg: Any = timm.get_pretrained_cfg(resolve_timm_name(arch, init))
    return [255 * x for x in pretrained_cfg.mean], [255 * x for x in pretrained_cfg.std]


def apply_backbone_normalization(cfg: Config) -> None:
    """Replace default MODEL.PIXEL_MEAN and PIXEL_STD with those of the initial weights."""
    model = cfg.MODEL
    if (list(model.PIXEL_MEAN), list(model.PIXEL_STD)) == (IMAGENET_MEAN, IMAGENET_STD):
        normalization = get_normalization(model.BACKBONE.ARCH, model.BACKBONE.INIT)
        model.PIXEL_MEAN, model.PIXEL_STD = normalization or (IMAGENET_MEAN, IMAGENET_STD)


def _read_file_metadata(file: str) -> dict[str, str]:
    if not Path(file).is_file():
        raise UserError(f"MODEL.BACKBONE.INIT names the file {file}, which does not exist.")
    if not file.endswith(".safetensors"):
        return {}
    try:
        with safe_open(file, "pt") as reader:
            return reader.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{file} is corrupt ({error}). Copy or download it again.") from error


def load_initial_weights(arch: str, init: str, **model_options: Any) -> dict[str, Tensor] | None:
    """Return the state dict for `init`, or None for random. `model_options` are passed to timm."""
    if init == "random":
        return None
    if is_weights_file(init):
        return _read_backbone_file(arch, init)
    name = resolve_timm_name(arch, init)
    with explain_download_error(f"timm/{name}", ", or give the file as MODEL.BACKBONE.INIT"):
        return timm.create_model(name, pretrained=True, **model_options).state_dict()


@contextmanager
def explain_download_error(repository: str, alternative: str = "") -> Iterator[None]:
    try:
        # huggingface_hub 2.10 overflows on the very long timeout that some machines set.
        timeout = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 86_400)
        with mock.patch.object(hub_constants, "HF_HUB_ETAG_TIMEOUT", timeout):
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The hub's client raises many exception types.
        raise DownloadError(
            f"Cannot download or load {repository}: {str(error).partition(chr(10))[0]:.200}\n"
            f"Check the network. Offline, run `hf download {repository}` on another machine and "
            f"copy its Hugging Face cache{alternative}."
        ) from error


def _read_backbone_file(arch: str, file: str) -> dict[str, Tensor]:
    metadata = _read_file_metadata(file)
    require_format_version(int(metadata.get("format_version", 1)), FORMAT_VERSION, file)
    if metadata.get("architecture", arch) != arch:
        file_arch = metadata["architecture"]
        raise UserError(
            f"{file} contains a {file_arch}, not a {arch}. Set MODEL.BACKBONE.ARCH {file_arch}."
        )
    content = read_tensor_file(Path(file))
    weights = next(
        (content[x] for x in _WEIGHT_ENTRIES if isinstance(content.get(x), dict)), content
    )
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): x for key, x in weights.items()}


def load_weights_strictly(
    body: nn.Module, arch: str, weights: dict[str, Tensor], source: str
) -> None:
    """Load every weight of `body` or raise UserError. Heads in `weights` are ignored."""

    # timm's feature extractors flatten `stages.0` to `stages_0`.
    def normalize_key(key: str) -> str:
        return key.replace("_", ".")

    model_keys = {normalize_key(key): key for key in body.state_dict()}
    overlaps = [
        len(model_keys.keys() & {normalize_key(k.removeprefix(p)) for k in weights})
        for p in _PREFIXES
    ]
    prefix = _PREFIXES[overlaps.index(max(overlaps))]
    unprefixed = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    matched = {model_keys.get(normalize_key(key), key): value for key, value in unprefixed.items()}
    # An unknown key inside a stage of `body` indicates a deeper network than `arch`.
    stage_prefixes = tuple(f"{normalize_key(name)}." for name, _ in body.named_children())
    if matched.keys() & model_keys.values():
        matched = {
            key: value
            for key, value in matched.items()
            if normalize_key(key) in model_keys or normalize_key(key).startswith(stage_prefixes)
        }
    require_matching_keys(body, matched, f"{source} does not match the backbone {arch}")
    body.load_state_dict(matched, strict=False)


def write_backbone_file(
    path: Path, weights: dict[str, Tensor], arch: str, mean: list[float], std: list[float]
) -> None:
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "architecture": arch,
        "mean": json.dumps(mean),
        "std": json.dumps(std),
    }
    tensors = {key: value.cpu().contiguous() for key, value in weights.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, metadata))
