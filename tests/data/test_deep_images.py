"""Images with more than 8 bits or more than 3 bands."""

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import avif_encode, png_encode
from PIL import Image

import selftrain_det
from selftrain_det.data.images import read_image
from selftrain_det.data.intensity import scale_to_uint8
from selftrain_det.data.intensity_sampling import derive_intensity_range
from selftrain_det.data.pools import scan_images
from selftrain_det.selftraining.store import LabelStore
from support import (
    assert_same_detections,
    assert_same_tensors,
    load_model_weights,
    read_json,
    write_json,
)

RAMP = np.tile(np.linspace(0, 1, 256), (16, 1))


def write_pixels(path, pixels):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".png":
        path.write_bytes(png_encode(np.ascontiguousarray(pixels)))
    else:
        tifffile.imwrite(path, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    return path


def read_with_derived_range(path):
    limits = derive_intensity_range(scan_images([path.parent]))
    return np.asarray(read_image(path, intensity_range=limits).image).astype(int)


@pytest.mark.parametrize("band_count", [1, 3, 4])
@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high"),
    [
        (".png", np.uint16, 29_300, 31_000),
        (".png", np.uint16, 0, 4095),
        (".tif", np.uint16, 29_300, 31_000),
        (".tif", np.int16, -1000, 3000),
        (".tif", np.float32, 18.5, 36.6),
        (".tif", np.float64, -0.002, 0.004),
    ],
)
def test_the_data_range_fills_8_bits(tmp_path, suffix, dtype, low, high, band_count):
    band = (low + RAMP * (high - low)).astype(dtype)
    bands = [band, band, band, band[:, ::-1]][:band_count]
    path = write_pixels(tmp_path / f"a{suffix}", np.dstack(bands).squeeze())
    assert np.abs(read_with_derived_range(path) - 255 * RAMP[..., None]).max() <= 2


def test_images_share_one_range(tmp_path):
    cold = write_pixels(tmp_path / "cold.tif", (10 + 10 * RAMP).astype(np.float32))
    warm = write_pixels(tmp_path / "warm.tif", (20 + 10 * RAMP).astype(np.float32))
    assert read_with_derived_range(cold).max() == pytest.approx(128, abs=1)
    assert read_with_derived_range(warm).min() == pytest.approx(128, abs=1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -9999, -3.4e38])
def test_missing_data_and_hot_pixels_do_not_widen_the_range(tmp_path, value):
    pixels = (20 + 10 * RAMP).astype(np.float32)
    pixels[:4], pixels[10, 100] = value, 5000
    levels = read_with_derived_range(write_pixels(tmp_path / "a.tif", pixels))
    assert np.abs(levels[-1, :, 0] - np.arange(256)).max() <= 1


def test_an_8_bit_infrared_band_is_not_alpha(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    assert np.array_equal(
        read_image(write_pixels(tmp_path / "a.tif", pixels)).image, pixels[..., :3]
    )


def test_avif_is_decoded(tmp_path):
    pixels = np.dstack([255 * RAMP] * 3).astype(np.uint8)
    (tmp_path / "a.avif").write_bytes(avif_encode(pixels, level=95))
    assert np.abs(np.asarray(read_image(tmp_path / "a.avif").image, int) - pixels).max() <= 4


def test_released_models_keep_the_range_of_the_data_type(tmp_path):
    pixels = (29_300 + 1700 * RAMP).astype(np.uint16)
    image = read_image(write_pixels(tmp_path / "a.png", pixels), intensity_range=("dtype",)).image
    assert np.array_equal(np.asarray(image)[..., 0], (pixels / 257).round())


@given(st.lists(st.floats(width=32), min_size=2), st.integers(-999, 999), st.integers(1, 9999))
def test_scaling_is_monotonic(values, low, span):
    values = np.sort(np.array(values, np.float32))
    levels = scale_to_uint8(values[None], (low, low + span))[0]
    assert (np.diff(levels[~np.isnan(values)].astype(int)) >= 0).all()
    assert (levels[values >= low + span] == 255).all()
    assert not levels[~(values > low)].any()


def test_deep_copies_train_label_predict_and_export_like_8_bit_images(
    shapes_directory, training_overrides, tmp_path
):
    """Each deep value is 29,300 + 6 * the 8-bit value, and all images span 0 to 255."""
    for depth in ("8", "16"):
        (root := tmp_path / depth).mkdir()
        for split in ("labeled", "val", "pool"):
            document = read_json(shapes_directory / f"{split}.json")
            for entry in document["images"]:
                pixels = np.array(Image.open(shapes_directory / entry["file_name"]))
                pixels[:4, :4], pixels[-4:, -4:] = 0, 255
                entry["file_name"] = entry["file_name"].replace(".jpg", ".png")
                deep_pixels = 29_300 + 6 * pixels.astype(np.uint16)
                write_pixels(root / entry["file_name"], deep_pixels if depth == "16" else pixels)
            write_json(root / f"{split}.json", document)
        datasets = {"TRAIN": "labeled.json", "TEST": "val.json", "UNLABELED": "pool"}
        overrides = {f"DATASETS.{key}": root / name for key, name in datasets.items()}
        overrides |= {"OUTPUT_DIR": root / "run", "MODEL.RETINANET.SCORE_THRESH_TEST": 0.001}
        selftrain_det.train("base/paper", training_overrides | overrides)
        selftrain_det.label(root / "run", root / "pool", root / "store", threshold=0.001)
        selftrain_det.predict(root / "run", root / "val", root / "predicted", threshold=0.001)
    shallow, deep = tmp_path / "8", tmp_path / "16"
    assert selftrain_det.load_config(deep / "run").INPUT.INTENSITY_RANGE == (29_300, 30_830)
    assert_same_tensors(load_model_weights(deep / "run"), load_model_weights(shallow / "run"))
    boxes = [LabelStore(root / "store").read().boxes for root in (shallow, deep)]
    assert len(boxes[0]) and np.array_equal(*boxes)
    predictions = [read_json(root / "predicted/predictions.json") for root in (shallow, deep)]
    assert predictions[0]["annotations"] == predictions[1]["annotations"] != []
    expected = selftrain_det.load(shallow / "run")(shallow / "val/0000.png")
    deep_pixels = 29_300 + 6 * np.asarray(Image.open(shallow / "val/0000.png"), np.uint16)
    assert_same_detections(selftrain_det.load(deep / "run")(deep_pixels), expected)
    onnxruntime = pytest.importorskip("onnxruntime")
    selftrain_det.export(deep / "run", tmp_path / "deep.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "deep.onnx")
    outputs = session.run(None, {"image": deep_pixels.astype(np.float32)})
    assert_same_detections(tuple(outputs), expected)
