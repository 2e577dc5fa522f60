"""Replaces the operators that ONNX runtimes lack or disagree on."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from selftrain_det.layers.resize import resize_axis

OPSET = 18
_MAX_NMS_OUTPUTS = 100_000


class PortableResize(TorchFunctionMode):
    """Computes antialiased resizes with elementary operators.

    OpenVINO's antialiased Resize has another filter than Pillow's, and TensorRT has none.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.interpolate or not kwargs["antialias"]:
            return function(*args, **(kwargs or {}))
        images = args[0]
        for axis, length in ((3, kwargs["size"][1]), (2, kwargs["size"][0])):
            images = resize_axis(images, axis, torch.as_tensor(length), kwargs["mode"] == "bicubic")
        return images


def register_nms() -> None:
    torch.onnx.register_custom_op_symbolic("torchvision::nms", _export_nms, OPSET)


def _export_nms(graph: Any, boxes: Any, scores: Any, max_iou: Any) -> Any:
    def add_constant(value: Any) -> Any:
        return graph.op("Constant", value_t=torch.tensor(value))

    boxes = graph.op("Unsqueeze", boxes, add_constant([0]))
    scores = graph.op("Unsqueeze", scores, add_constant([0, 1]))
    # torchvision's limit, the largest int64, does not fit the 32 bits of other runtimes. They also
    # differ in the default score threshold, and proposals have negative logits.
    limits = [_MAX_NMS_OUTPUTS], [float(max_iou.node().t("value"))], [-1e30]
    kept = graph.op("NonMaxSuppression", boxes, scores, *map(add_constant, limits))
    return graph.op("Gather", kept, add_constant(2), axis_i=1)


def make_integer_divisions_exact(model: Any) -> None:
    """Subtract the remainder first, since OpenVINO divides in floats and does not truncate."""
    import onnx

    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    integers = {x.name for x in values if x.type.tensor_type.elem_type == onnx.TensorProto.INT64}
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Div" and (name := node.output[0]) in integers:
            remainder = onnx.helper.make_node("Mod", node.input, [f"{name}_remainder"], fmod=1)
            multiple = onnx.helper.make_node(
                "Sub", [node.input[0], *remainder.output], [f"{name}_multiple"]
            )
            node.input[0] = multiple.output[0]
            model.graph.node.insert(index, multiple)
            model.graph.node.insert(index, remainder)
