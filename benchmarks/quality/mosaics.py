"""Scores a model in tiles on mosaics of 8 x 8 DeepPCB boards, and on the same boards one by one.

python benchmarks/quality/mosaics.py DATASETS OUTPUT [--model RUN] [--budget 10m]

Without a model, `fit` first trains one on a mosaic of 64 other boards.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import selftrain_det
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from selftrain_det.utils.file_io import write_json

BOARD_SIZE, SIDE_COUNT, MOSAIC_COUNT = 640, 8, 2
BOARD_COUNT = SIDE_COUNT**2


def write_mosaics(boards: DetectionDataset, path: Path) -> Path:
    records, size = [], BOARD_SIZE * SIDE_COUNT
    corners = BOARD_SIZE * np.mgrid[:SIDE_COUNT, :SIDE_COUNT].reshape(2, -1).T
    for start in range(0, len(boards), BOARD_COUNT):
        part, mosaic = boards.take(start + np.arange(BOARD_COUNT)), Image.new("RGB", (size, size))
        for index, corner in enumerate(corners.tolist()):
            mosaic.paste(Image.open(part.get_path(index)), tuple(corner))
        mosaic.save(path.with_name(name := f"{path.stem}{start}.png"), compress_level=1)
        shifted = part.boxes + np.tile(corners[part.image_indices], 2)
        boxes = [Box(*box, label) for box, label in zip(shifted, part.labels, strict=True)]
        records.append(ImageRecord(len(records) + 1, name, size, size, boxes))
    classes = boards.classes, boards.category_ids
    write_json(
        path, convert_to_coco(DetectionDataset.from_records(path, path.parent, records, *classes))
    )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path, help="a run that was trained on single boards")
    parser.add_argument("--budget", default="10m")
    options = parser.parse_args()
    (output := options.output).mkdir(parents=True, exist_ok=True)
    data = selftrain_det.check(
        options.data / "deeppcb/all_labels.json", val=options.data / "deeppcb/val.json"
    )
    boards = data.validation.take(np.arange(MOSAIC_COUNT * BOARD_COUNT))
    write_json(output / "boards.json", convert_to_coco(boards))
    mosaics, overrides = write_mosaics(boards, output / "val.json"), {}
    if model := options.model:
        overrides["INPUT.TILE_SCALE"] = (
            selftrain_det.load_config(model).INPUT.MAX_SIZE_TEST / BOARD_SIZE
        )
    else:
        labeled = write_mosaics(data.labeled.take(np.arange(BOARD_COUNT)), output / "train.json")
        selftrain_det.fit(
            labeled, output=(model := output / "run"), val=mosaics, budget=options.budget
        )
    single = selftrain_det.evaluate(
        output / "boards.json", output / "single", model=model, images=boards.root
    )
    tiled = selftrain_det.evaluate(mosaics, output / "tiled", model=model, overrides=overrides)
    print(f"{len(boards)} boards: {single['AP']:.1f} AP one by one, {tiled['AP']:.1f} in mosaics")


if __name__ == "__main__":
    main()
