"""Labeling a directory, including decoding and writing, compared with a DefaultPredictor loop."""

import json
import math
import shutil
import tempfile
import time
from contextlib import nullcontext
from types import SimpleNamespace

from PIL import Image

import selftrain_det
from cases import is_gpu_available, list_imagenet_files

# An untrained model has no detections, which would skip our box tower and NMS in both runs.
CANDIDATES_PER_IMAGE = 500
# A GPU would finish the files during warm-up, so each file is linked several times.
COPY_COUNT = 25 if is_gpu_available() else 1


def prepare_inputs(
    data_directory, temporary_directory, images, arch="resnet50", size=640, classes=80, resize=None
):
    import torch
    from torch.optim.swa_utils import update_bn

    from selftrain_det.checkpoint.model_file import SavedModel
    from selftrain_det.data.images import read_image
    from selftrain_det.engine.predictor import Predictor
    from selftrain_det.modeling.build import build_detector

    (unlabeled_directory := temporary_directory / "unlabeled").mkdir()
    for file in list_imagenet_files(data_directory)[:images]:
        if resize:
            Image.open(file).convert("RGB").resize(resize).save(
                unlabeled_directory / file.name, quality=90
            )
        else:
            shutil.copy(file, unlabeled_directory)
        for copy_index in range(1, COPY_COUNT):
            (unlabeled_directory / f"copy{copy_index}_{file.name}").hardlink_to(
                unlabeled_directory / file.name
            )
    overrides = {
        "MODEL.BACKBONE": {"ARCH": arch, "INIT": "random"},
        "MODEL.RETINANET.NUM_CLASSES": classes,
        "INPUT": {"MIN_SIZE_TEST": size, "MAX_SIZE_TEST": size},
    }
    cfg = selftrain_det.load_config("retinanet_R50", overrides)
    torch.manual_seed(0)
    detector = build_detector(cfg)
    class_metadata = SimpleNamespace(
        classes=[f"class {n}" for n in range(classes)], category_ids=range(classes)
    )
    SavedModel.from_detector(detector, cfg, class_metadata).write(temporary_directory)
    build_sample = Predictor(SavedModel.read(temporary_directory)).build_sample
    batch = detector.preprocess_images(
        [build_sample(read_image(f)) for f in sorted(unlabeled_directory.iterdir())[:4]]
    ).tensor
    with torch.no_grad():
        update_bn([batch], detector.backbone)
        logits, _ = detector.head(list(detector.eval().backbone(batch).values()))
        top_logits = torch.cat([level.flatten() for level in logits]).topk(
            len(batch) * CANDIDATES_PER_IMAGE
        )
        detector.head.cls_score.bias += math.log(0.05 / 0.95) - top_logits.values[-1]
    SavedModel.from_detector(detector, cfg, class_metadata).write(temporary_directory)


def run_ours(_data_directory, temporary_directory, images, **_):
    from selftrain_det.cli import main
    from selftrain_det.selftraining import labeling

    start_times, label = [], labeling._write_labels
    labeling._write_labels = lambda *inputs: (
        start_times.append(time.perf_counter()) or label(*inputs)
    )
    store_directory = tempfile.mkdtemp(dir=temporary_directory)
    main(
        [
            "label",
            "--model",
            str(temporary_directory),
            "--images",
            str(temporary_directory / "unlabeled"),
            "--output",
            store_directory,
        ]
    )
    end_time = time.perf_counter()
    return {
        "seconds": end_time - start_times[0],
        "end_time": end_time,
        "items": images * COPY_COUNT,
    }


def run_peer(_data_directory, temporary_directory, **_):
    import torch
    from detectron2.data.detection_utils import read_image
    from detectron2.engine import DefaultPredictor
    from detectron2.evaluation.coco_evaluation import instances_to_coco_json

    predictor, detections = DefaultPredictor(selftrain_det.load_config(temporary_directory)), []
    start_time = time.perf_counter()
    for file in sorted((temporary_directory / "unlabeled").iterdir()):
        with torch.autocast("cuda") if is_gpu_available() else nullcontext():
            instances = predictor(read_image(str(file), "BGR"))["instances"].to("cpu")
        detections += instances_to_coco_json(instances, file.name)
    (temporary_directory / "detections.json").write_text(json.dumps(detections))
    return {"seconds": time.perf_counter() - start_time, "end_time": time.perf_counter()}
