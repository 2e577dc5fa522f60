"""S4 with decoding on one core, compared with the same operations in Albumentations."""

import os
import time

import cv2
import numpy as np

from selftrain_det.data.labeled import load_labeled

SAMPLE_COUNT = 1000


def prepare_inputs(_data_directory, _temporary_directory):
    pass


def _time_augmentation(data_directory, augment):
    cv2.setNumThreads(0)
    dataset, _ = load_labeled(data_directory / "coco/annotations/instances_train2017.json")
    start_time = time.perf_counter()
    for sample_index in range(SAMPLE_COUNT):
        image_index = sample_index % len(dataset)
        augment(dataset.get_path(image_index), dataset.boxes[dataset.get_rows(image_index)])
    return {"seconds": time.perf_counter() - start_time, "items": SAMPLE_COUNT}


def run_ours(data_directory, _temporary_directory):
    from selftrain_det.data.transforms.detection import SCALE_RANGES, DetectionAugmentation
    from selftrain_det.data.transforms.policies import RandAugment

    augmentation, rng = (
        DetectionAugmentation(640, 640, SCALE_RANGES["S4"], RandAugment()),
        np.random.default_rng(0),
    )
    return _time_augmentation(
        data_directory, lambda path, boxes: augmentation.load(path, boxes, rng)
    )


def run_peer(data_directory, _temporary_directory):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    def build_color_jitter(**options):
        return A.ColorJitter(
            **{"brightness": 0, "contrast": 0, "saturation": 0, "hue": 0} | options, p=1
        )

    def build_affine(**options):
        return A.Affine(**options, interpolation=cv2.INTER_NEAREST, fill=128, p=1)

    operations = [
        A.NoOp(p=1),
        A.AutoContrast(p=1),
        A.Equalize(p=1),
        A.InvertImg(p=1),
        A.Posterize(4, p=1),
        A.NoOp(p=1),  # At magnitude 10, Solarize changes no pixel.
        A.Solarize((0.5, 0.5), p=1),
        build_color_jitter(saturation=(1.9, 1.9)),
        A.RandomBrightnessContrast(0, (0.9, 0.9), p=1),
        A.RandomBrightnessContrast((0.9, 0.9), 0, brightness_by_max=False, p=1),
        A.Sharpen(p=1),
        A.CoarseDropout((1, 1), (80, 80), (80, 80), fill=128, p=1),
        build_affine(rotate=(-30, 30)),
        *(build_affine(shear={"x": 0, "y": 0} | {axis: (-17, 17)}) for axis in "xy"),
        *(build_affine(translate_px={"x": 0, "y": 0} | {axis: (-100, 100)}) for axis in "xy"),
    ]
    transforms = [
        A.SomeOf(operations, n=2, replace=True),
        A.HorizontalFlip(),
        A.LongestMaxSize(list(range(320, 1281))),
        A.RandomCrop(640, 640, pad_if_needed=True, pad_position="top_left"),
    ]
    compose = A.Compose(transforms, A.BboxParams("pascal_voc", ["labels"], clip=True), seed=0)

    def augment(path, boxes):
        image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        compose(image=image, bboxes=boxes, labels=np.zeros(len(boxes)))

    return _time_augmentation(data_directory, augment)
