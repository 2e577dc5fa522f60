"""Prints a trained model's AP and speed in float32, and in the precision that labeling uses.

python benchmarks/quality/precision.py RUN LABELS
"""

import argparse
import time

import selftrain_det
from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.engine.predictor import Predictor
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.structures.dataset import DetectionDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("labels")
    options = parser.parse_args()
    model, ground_truth = SavedModel.read(options.run), selftrain_det.check(options.labels).labeled
    files = [(index, ground_truth.get_path(index)) for index in range(len(ground_truth))]
    for title, is_mixed in (("float32", False), ("labeling", True)):
        predictor, start_time = Predictor(model, mixed_precision=is_mixed), time.perf_counter()
        results = dict(predictor.detect_files(files, len(files)))
        speed = len(files) / (time.perf_counter() - start_time)
        ordered = [results[index] for index, _ in files]
        detections = DetectionDataset.from_detections(
            ground_truth.root, ground_truth.names, ordered, model
        )
        ap = CocoEvaluation(ground_truth, detections.remap_classes(ground_truth)).ap
        print(f"{title}: {ap:.2f} AP on {len(files)} images, {speed:.2f} images/s")


if __name__ == "__main__":
    main()
