import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from selftrain_det.data.images import UnreadableImageError, apply_orientation_to_boxes, read_image
from support import generate_image, save_image


def read_pixels(path, **options):
    return np.asarray(read_image(path, **options).image).astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".webp"])
def test_exif_orientation_applies_to_pixels_and_boxes(tmp_path, orientation, suffix):
    stored_pixels = np.zeros((30, 50, 3), np.uint8)
    stored_pixels[4:12, 6:26] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(stored_pixels).save(path := tmp_path / f"a{suffix}", exif=exif, lossless=True)
    decoded = read_image(path)
    with Image.open(path) as pillow_image:
        assert np.array_equal(decoded.image, ImageOps.exif_transpose(pillow_image))
    assert decoded.size == decoded.image.size
    box = apply_orientation_to_boxes(np.array([[6.0, 4, 26, 12]]), (50, 30), orientation)
    assert tuple(box[0]) == decoded.image.getbbox()


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "PNG")],
)
def test_color_modes_convert_to_rgb(tmp_path, mode, image_format):
    image = generate_image(0).convert(mode)
    image.save(tmp_path / "a.JPEG", image_format, quality=98)
    assert np.abs(read_pixels(tmp_path / "a.JPEG") - np.asarray(image.convert("RGB"))).mean() < 2


def test_transparency_is_composited_on_white(tmp_path):
    Image.new("RGBA", (8, 8), (10, 20, 30, 0)).save(tmp_path / "a.png")
    assert (read_pixels(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_16_bit_images_are_scaled_to_8_bits(tmp_path, suffix):
    Image.fromarray(np.tile(np.arange(256, dtype=np.uint16) * 257, (4, 1))).save(
        tmp_path / f"a{suffix}"
    )
    assert np.array_equal(read_pixels(tmp_path / f"a{suffix}")[0, :, 1], np.arange(256))


def test_reduced_decoding_reports_original_size(tmp_path):
    reduced = read_image(save_image(tmp_path / "a.jpg", size=(800, 600)), long_side=190)
    assert (reduced.image.size, reduced.size) == ((200, 150), (800, 600))


@pytest.mark.parametrize("fraction", [0, 0.7])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_files_are_unreadable(tmp_path, fraction, suffix):
    content = (path := save_image(tmp_path / f"a{suffix}", size=(400, 300))).read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(UnreadableImageError, match=path.name):
        read_image(path, long_side=64)


def test_oversized_image_is_rejected_from_header(tmp_path):
    content = bytearray(save_image(path := tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 40_000, 25_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UnreadableImageError, match="limit of 250,000,000 pixels"):
        read_image(path)
