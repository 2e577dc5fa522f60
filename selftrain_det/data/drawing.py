"""Draws boxes and masks into an image."""

import colorsys
from collections.abc import Sequence

from PIL import Image, ImageDraw

from selftrain_det.structures.dataset import Detections
from selftrain_det.structures.masks import decode_mask

_MASK_OPACITY = 115


def get_class_color(label: int) -> str:
    """Return a hex color. Golden-ratio steps keep adjacent labels far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.03 + label * 0.618) % 1, 0.85, 1.0)
    return f"#{int(red * 255):02x}{int(green * 255):02x}{int(blue * 255):02x}"


def draw_detections(image: Image.Image, detections: Detections, classes: Sequence[str]) -> None:
    """`image` may be a resized copy of the one that `detections` refer to."""
    draw, scale = ImageDraw.Draw(image), max(1, min(max(image.size), 4 * min(image.size)) // 400)
    boxes = detections.resize(image.size).boxes
    for rle, label in zip(detections.masks or (), detections.labels, strict=False):
        if rle is not None:
            opacity = Image.fromarray(decode_mask(rle) * _MASK_OPACITY)
            image.paste(get_class_color(label), mask=opacity.resize(image.size))
    for box, score, label in zip(boxes.tolist(), detections.scores, detections.labels, strict=True):
        # In a large image, small objects get thin lines and small captions.
        unit = max(1, min(scale, int(max(box[2] - box[0], box[3] - box[1])) // 24))
        color, caption = get_class_color(label), f"{classes[label]} {score:.2f}"
        draw.rectangle(box, outline=color, width=unit + 1)
        corner = box[0], max(0, box[1] - 14 * unit)
        draw.text(corner, caption, color, font_size=12 * unit, stroke_width=unit, stroke_fill=0)
