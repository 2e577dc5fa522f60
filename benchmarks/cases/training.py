"""Training, with data loading, compared with upstream Detectron2's model, loader and trainer."""

import json
import tempfile
import time

from cases import (
    count_peer_workers,
    get_step_counts,
    is_gpu_available,
    read_coco_labels,
    time_training_command,
)

BATCH_SIZE = 16 if is_gpu_available() else 2


def prepare_inputs(data_directory, temporary_directory, classes=80, **_):
    labels = read_coco_labels(data_directory)
    labels["categories"] = labels["categories"][:classes]
    category_ids = {category["id"] for category in labels["categories"]}
    labels["annotations"] = [
        box for box in labels["annotations"] if box["category_id"] in category_ids
    ]
    (temporary_directory / "labels.json").write_text(json.dumps(labels))


def _build_overrides(arch="resnet50", size=640, **_):
    return {
        "MODEL.BACKBONE.ARCH": arch,
        "MODEL.BACKBONE.INIT": "random",
        "INPUT.SIZE": size,
        "INPUT.AUGMENT": "S4",
        "SOLVER.IMS_PER_BATCH": BATCH_SIZE,
        "SOLVER.BASE_LR": 1e-4,
    }


def run_ours(data_directory, temporary_directory, steps, config="retinanet_R50", **settings):
    overrides = _build_overrides(**settings) | {
        "DATASETS.TRAIN": temporary_directory / "labels.json",
        "DATASETS.IMAGES": data_directory / "coco/train2017",
        "DATASETS.TEST": (),
        "DATASETS.UNLABELED": (),
        # A long run on a GPU is compiled, and this one is too short for that.
        "SOLVER.STATIC_SHAPES": is_gpu_available(),
        "OUTPUT_DIR": tempfile.mkdtemp(dir=temporary_directory),
    }
    arguments = [argument for pair in overrides.items() for argument in pair]
    return time_training_command(["train", "--config-file", config, *arguments], steps, BATCH_SIZE)


def run_peer(
    data_directory, temporary_directory, steps, config="retinanet_R50", classes=80, **settings
):
    """Train with the same scale jitter and crop but no RandAugment, and with AMP on a GPU."""
    from detectron2.data import DatasetMapper, build_detection_train_loader
    from detectron2.data import transforms as T
    from detectron2.data.datasets import load_coco_json
    from detectron2.engine import AMPTrainer, SimpleTrainer
    from detectron2.modeling import build_model
    from detectron2.solver import build_optimizer

    import selftrain_det

    cfg = selftrain_det.load_config(config, _build_overrides(**settings))
    model, size = cfg.MODEL, cfg.INPUT.SIZE
    model.RETINANET.NUM_CLASSES = model.ROI_HEADS.NUM_CLASSES = classes
    cfg.SOLVER.CLIP_GRADIENTS.ENABLED = False
    if model.BACKBONE.ARCH == "resnet50":
        is_retinanet = model.META_ARCHITECTURE == "RetinaNet"
        model.BACKBONE.NAME = f"build_{'retinanet_' * is_retinanet}resnet_fpn_backbone"
        stages = [f"res{stage_index}" for stage_index in range(2 + is_retinanet, 6)]
        model.RESNETS.OUT_FEATURES = model.FPN.IN_FEATURES = stages
        model.RESNETS.NORM, model.RESNETS.STRIDE_IN_1X1 = "BN", False
    jitter = [T.RandomFlip(), T.ResizeScale(0.5, 2.0, size, size), T.FixedSizeCrop((size, size))]
    loader = build_detection_train_loader(
        load_coco_json(
            str(temporary_directory / "labels.json"),
            str(data_directory / "coco/train2017"),
            "benchmark",
        ),
        mapper=DatasetMapper(
            True, augmentations=jitter, image_format="RGB", use_instance_mask=model.MASK_ON
        ),
        total_batch_size=BATCH_SIZE,
        num_workers=count_peer_workers(),
    )
    detector = build_model(cfg)
    trainer_class, (warmup_steps, steps) = (
        AMPTrainer if is_gpu_available() else SimpleTrainer,
        get_step_counts(steps),
    )
    trainer = trainer_class(detector, loader, build_optimizer(cfg, detector))
    trainer.train(0, warmup_steps)
    start_time = time.perf_counter()
    trainer.train(0, steps)
    return {"seconds": time.perf_counter() - start_time, "end_time": time.perf_counter()}
