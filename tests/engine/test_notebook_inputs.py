import io

import numpy as np
import pytest
import torch
from PIL import Image

import selftrain_det
from selftrain_det.utils.errors import UserError
from support import assert_same_detections


@pytest.fixture(scope="module")
def detect(teacher_directory):
    return selftrain_det.load(teacher_directory)


@pytest.fixture
def pixels(shapes_directory):
    return np.array(Image.open(shapes_directory / "labeled/0000.jpg"))[:56]


def test_every_kind_of_input_gives_the_same_detections(detect, pixels, tmp_path):
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "turned.png", exif=exif)
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    inputs = [str(path), Image.open(path).convert("RGBA"), Image.open(tmp_path / "turned.png")]
    inputs += [pixels, pixels / 255, pixels.astype(np.float32), pixels.astype(np.int64)]
    inputs += [tensor, tensor.numpy(), (tensor / 255).requires_grad_(), torch.tensor(pixels)]
    results = [*detect(inputs), *detect(torch.stack([tensor] * 2))]
    assert len(results) == len(inputs) + 2
    for result in results:
        assert_same_detections(result, detect(path))


@pytest.mark.parametrize(
    "value, message",
    [(torch.randn(3, 8, 8), "normalized"), (np.zeros((0, 5, 3)), "shape"), (None, "NoneType")],
)
def test_bad_input_is_named(detect, value, message):
    with pytest.raises(UserError, match=message):
        detect(value)


def test_result_names_its_classes_and_draws_itself(detect, pixels):
    result = detect(pixels)
    assert result.class_names == [detect.classes[label] for label in result.labels]
    assert result.filter().scores.tolist() == [x for x in result.scores if x >= detect.threshold]
    assert np.array_equal(result.draw(1), pixels)
    assert not np.array_equal(result.draw(result.scores[0]), pixels)
    assert np.array_equal(Image.open(io.BytesIO(result._repr_png_())), result.draw())
