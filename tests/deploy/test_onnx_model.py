import json

import numpy as np
import pytest

import selftrain_det
from selftrain_det.data.images import read_image
from support import assert_same_detections, compile_for_openvino, run_cli

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


# Of the operators that TensorRT 10 documents, those that our models may need.
TENSORRT_OPERATORS = {
    "Abs", "Add", "And", "ArgMax", "AveragePool", "BatchNormalization", "Cast", "Clip", "Concat",
    "Constant", "ConstantOfShape", "Conv", "Div", "Equal", "Erf", "Exp", "Expand", "Flatten",
    "Floor", "Gather", "GatherElements", "GatherND", "Gemm", "Greater", "GreaterOrEqual",
    "Identity", "If", "IsInf", "IsNaN", "LayerNormalization", "Less", "Log", "LogSoftmax", "MatMul",
    "Max", "MaxPool", "Min", "Mod", "Mul", "Neg", "NonMaxSuppression", "NonZero", "Not", "Or",
    "Pad", "Pow", "Range", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum",
    "Relu", "Reshape", "Resize", "RoiAlign", "ScatterElements", "ScatterND", "Shape", "Sigmoid",
    "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tile", "TopK", "Transpose", "Unsqueeze",
    "Where", "Xor",
}  # fmt: skip


@pytest.mark.parametrize("architecture", ["voting", "GeneralizedRCNN"])
def test_fixed_size_has_only_operators_of_tensorrt(
    voting_model_directory, training_overrides, shapes_directory, tmp_path, architecture
):
    run_directory = voting_model_directory
    if architecture == "GeneralizedRCNN":
        overrides = {"DATASETS": {"UNLABELED": (), "TEST": ()}}
        selftrain_det.train("faster_rcnn_R50", training_overrides | overrides)
        run_directory = training_overrides["OUTPUT_DIR"]
    path = tmp_path / "a.onnx"
    run_cli("export", "--model", run_directory, "--output", path, "--size", "150x100")
    graph = onnx.load(path).graph
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    assert {node.op_type for node in graph.node} <= TENSORRT_OPERATORS
    assert all(constants[x.input[1]] <= 3840 for x in graph.node if x.op_type == "TopK")
    assert not any(x.name == "antialias" and x.i for node in graph.node for x in node.attribute)
    image = np.asarray(read_image(shapes_directory / "labeled/0000.jpg").image.resize((150, 100)))
    outputs = tuple(onnxruntime.InferenceSession(path).run(None, {"image": image}))
    expected = selftrain_det.load(run_directory)(image)
    # The tolerance allows for a voter that the resize moves across its IoU threshold.
    assert_same_detections(outputs, expected, 1.5, 3e-3, score_threshold=expected.scores[2])
    assert_same_detections(compile_for_openvino(path)(image), outputs, 0.1, 2e-3, 0.05)


@pytest.mark.parametrize("architecture", ["RetinaNet", "voting", "GeneralizedRCNN"])
def test_onnx_matches_torch_across_image_sizes_and_empty_outputs(
    teacher_directory,
    voting_model_directory,
    training_overrides,
    shapes_directory,
    tmp_path,
    architecture,
):
    run_directory = voting_model_directory if architecture == "voting" else teacher_directory
    if architecture == "GeneralizedRCNN":
        overrides = {
            "MODEL.META_ARCHITECTURE": architecture,
            "DATASETS.UNLABELED": (),
            "DATASETS.TEST": (),
        }
        selftrain_det.train("base/paper", training_overrides | overrides)
        run_directory = training_overrides["OUTPUT_DIR"]
    selftrain_det.export(run_directory, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    detector = selftrain_det.load(run_directory)
    run_in_openvino = compile_for_openvino(tmp_path / "a.onnx")
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert class_names == list(detector.classes)
    assert (
        json.loads(session.get_modelmeta().custom_metadata_map["threshold"]) == detector.threshold
    )
    # ONNX's Resize differs from Pillow's by 1 in a few pixel values.
    resize_tolerances = {"box_tolerance": 0.1, "score_tolerance": 2e-3, "score_threshold": 0.05}
    # That can move a voter across its IoU threshold, so voting gets a long edge of 64.
    other_sizes = [(64, 40), (30, 64)] if architecture == "voting" else [(200, 90), (40, 55)]
    for size in [(64, 64), *other_sizes]:
        image = np.asarray(read_image(shapes_directory / "labeled/0000.jpg").image.resize(size))
        outputs = tuple(session.run(None, {"image": image}))
        tolerances = {} if max(size) == 64 else resize_tolerances
        assert_same_detections(outputs, detector(image), **tolerances)
        assert_same_detections(run_in_openvino(image), outputs, 0.1, 2e-3, score_threshold=0.05)
    config = (run_directory / "config.yaml").read_text()
    strict_config = config.replace("SCORE_THRESH_TEST: 0.05", "SCORE_THRESH_TEST: 1")
    (tmp_path / "strict.yaml").write_text(strict_config)
    (tmp_path / "strict.pth").symlink_to(run_directory / "model_final.pth")
    selftrain_det.export(tmp_path / "strict.pth", tmp_path / "b.onnx")
    empty_outputs = onnxruntime.InferenceSession(tmp_path / "b.onnx").run(None, {"image": image})
    assert [output.shape for output in empty_outputs] == [(0, 4), (0,), (0,)]
