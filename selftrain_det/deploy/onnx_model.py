"""ONNX export of a detector with its resizing, normalization and NMS."""

import io
import json
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.deploy.onnx_operators import (
    OPSET,
    PortableResize,
    make_integer_divisions_exact,
    register_nms,
)
from selftrain_det.modeling.tracing import trace_with_resizing
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import write_atomically

logger = logging.getLogger(__name__)
_MAX_FIXED_SIZE = 8192


class _DeployedDetector(nn.Module):
    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        self.detector, self.settings = model.build(), model.cfg.INPUT
        if not self.detector.supports_export:
            raise UserError(
                f"MODEL.META_ARCHITECTURE {model.cfg.MODEL.META_ARCHITECTURE} does not support "
                "export. It must be a selftrain_det.modeling.Detector with supports_export."
            )
        self.detector.optimize_for_inference()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """H x W x 3 pixels give K x 4 boxes, K scores, K classes and any K x S x S masks."""
        # TensorRT takes uint8 only as the input of a cast.
        pixels, limits = image.float().permute(2, 0, 1), self.settings.INTENSITY_RANGE
        if len(limits) == 2:
            pixels = ((pixels - limits[0]) * (255 / (limits[1] - limits[0]))).round()
            pixels = torch.where(pixels > 0, pixels, 0).clamp(max=255)  # NaN becomes 0.
        with PortableResize():
            detections = trace_with_resizing(self.detector, pixels, self.settings)
        boxes, *others = detections.get_instances(0, None).get_fields().values()
        return boxes.tensor, *others


def export_onnx(model: SavedModel, path: Path, size: Sequence[int] | None = None) -> None:
    """The input `image` is RGB of H x W x 3, and the output `boxes` is in its pixels.

    It has any size, or the given (width, height). It is uint8, or the unscaled values as float32
    if the model has an intensity range.
    """
    try:
        import onnx

        if size:
            import onnxruntime  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"Export needs the package {error.name}: `pip install {error.name}`."
        ) from error
    if path.suffix != ".onnx":
        raise UserError(f"The output {path} must be a file whose name ends in .onnx.")
    if size and not (len(size) == 2 and 0 < min(size) <= max(size) <= _MAX_FIXED_SIZE):
        raise UserError(f"The size {size} must be a width and a height up to {_MAX_FIXED_SIZE}.")
    (width, height), generator = size or (400, 300), torch.Generator().manual_seed(0)
    example = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=generator)
    metadata = _describe_model(model)
    example = example.float() if "intensity_range" in metadata else example
    output_names = ["boxes", "scores", "classes"] + ["masks"] * model.cfg.MODEL.MASK_ON
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        register_nms()
        torch.onnx.export(
            _DeployedDetector(model).eval(),
            (example,),
            traced := io.BytesIO(),  # type: ignore[arg-type]
            input_names=["image"],
            output_names=output_names,
            dynamic_axes=({} if size else {"image": {0: "height", 1: "width"}})
            | {name: {0: "detections"} for name in output_names},
            opset_version=OPSET,
            dynamo=False,
        )
    content = _fold_constants(traced.getvalue()) if size else traced.getvalue()
    graph = onnx.load_from_string(content)
    make_integer_divisions_exact(graph)
    # ONNX Runtime declares all of its own domains, which other runtimes reject.
    del graph.opset_import[:]
    graph.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())
    dtype, shape = str(example.dtype).removeprefix("torch."), example.shape if size else "HW3"
    logger.info(
        f"Wrote {path}: {dtype} RGB `image` ({', '.join(map(str, shape))}) in; "
        f"{', '.join(output_names)} out. Keep the scores from {metadata['threshold']:g} up."
    )
    if "tile_size" in metadata:
        logger.info(f"It does not split large images: give it tiles of {metadata['tile_size']} px.")


def _describe_model(model: SavedModel) -> dict[str, object]:
    settings, threshold = model.cfg.INPUT, model.cfg.TEST.OPERATING_THRESHOLD
    metadata = {
        "classes": model.classes,
        "category_ids": model.category_ids,
        "threshold": threshold,
    }
    if len(settings.INTENSITY_RANGE) == 2:
        metadata["intensity_range"] = settings.INTENSITY_RANGE
    if settings.TILE_SCALE:
        metadata["tile_size"] = round(settings.MAX_SIZE_TEST / settings.TILE_SCALE)
    return metadata


def _fold_constants(content: bytes) -> bytes:
    """Replace all arithmetic on sizes by its result. The basic level adds no operator."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = f"{directory}/a.onnx", 3
        onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        return Path(options.optimized_model_filepath).read_bytes()
