"""Generated images of shapes on clutter, for the demo and the tests."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord

SHAPES = ("disc", "square", "triangle")


def generate_shapes(
    root: Path, split: str, count: int, seed: int, image_size: int = 128
) -> DetectionDataset:
    """Write `count` images into root/split, and return their labels."""
    (root / split).mkdir(parents=True, exist_ok=True)
    rng, records = np.random.default_rng(seed), []
    for index in range(count):
        image, boxes = _draw_image(rng, image_size)
        name = f"{split}/{index:04d}.jpg"
        image.save(root / name, quality=90)
        records.append(ImageRecord(index + 1, name, image_size, image_size, boxes))
    return DetectionDataset.from_records(root / split, root, records, SHAPES, (1, 2, 3))


def _draw_image(rng: np.random.Generator, image_size: int) -> tuple[Image.Image, list[Box]]:
    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.integers(low, high, 3).tolist())

    background = Image.fromarray(rng.integers(0, 130, (4, 4, 3), np.uint8))
    image = background.resize((image_size, image_size), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(6)):
        draw.line(
            rng.integers(image_size, size=4).tolist(),
            sample_color(60, 256),
            int(rng.integers(1, 4)),
        )
    boxes: list[Box] = []
    for _ in range(rng.integers(2, 7)):
        size, label = int(rng.integers(14, 36)), int(rng.integers(len(SHAPES)))
        left, top = rng.integers(image_size - size, size=2).tolist()
        box = Box(left, top, left + size, top + size, label)
        if any(_boxes_overlap(box, other) for other in boxes):
            continue
        right, bottom, fill = left + size - 1, top + size - 1, sample_color(90, 256)
        if SHAPES[label] == "triangle":
            draw.polygon(
                [(left, bottom), (right, bottom), (int(rng.integers(left, right)), top)], fill
            )
        else:
            draw_shape = draw.ellipse if SHAPES[label] == "disc" else draw.rectangle
            draw_shape((left, top, right, bottom), fill)
        boxes.append(box)
    noisy = np.asarray(image) + rng.normal(0, 8, (image_size, image_size, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), boxes


def _boxes_overlap(first: Box, second: Box) -> bool:
    overlap_in_x = first.left < second.right and second.left < first.right
    return overlap_in_x and first.top < second.bottom and second.top < first.bottom
