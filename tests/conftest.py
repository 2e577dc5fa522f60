import os
import shutil
import socket

# Two pytest workers and their subprocesses run concurrently, so each gets one thread.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

import selftrain_det.config  # Before Detectron2, which needs it with torch 2.16.
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.synthetic import generate_shapes
from support import TINY_OVERRIDES, read_json, save_image, write_json

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _select_cpu(request, monkeypatch):
    """Bit-exact results need a CPU, so "auto" means one, except in tests with the mark `cuda`."""
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory, _isolate_cache):
    """A directory with labeled.json, val.json, pool.json and the images of each."""
    root = tmp_path_factory.mktemp("shapes")
    for seed, (split, image_count) in enumerate({"labeled": 12, "val": 8, "pool": 16}.items()):
        write_json(
            root / f"{split}.json",
            convert_to_coco(generate_shapes(root, split, image_count, seed, image_size=64)),
        )
    return root


@pytest.fixture(scope="session")
def mask_directory(shapes_directory, tmp_path_factory):
    """labeled.json and val.json, in which the mask of each box is its lower left half."""
    root = tmp_path_factory.mktemp("masks")
    for split in ("labeled", "val"):
        document = read_json(shapes_directory / f"{split}.json")
        for annotation in document["annotations"]:
            x, y, width, height = annotation["bbox"]
            annotation["segmentation"] = [[x, y, x + width, y + height, x, y + height]]
        write_json(root / f"{split}.json", document)
        (root / split).symlink_to(shapes_directory / split)
    return root


@pytest.fixture(scope="session")
def classification_directory(tmp_path_factory, _isolate_cache):
    """A classification dataset of three classes, in coarse/fine subdirectories."""
    root = tmp_path_factory.mktemp("classes")
    for index in range(24):
        directory = ("animal/cat", "animal/dog", "plant/fern")[index % 3]
        save_image(root / directory / f"{index}.png", index, (40, 36))
    return root


@pytest.fixture
def unlabeled_directory(shapes_directory, tmp_path):
    """A copy of the unlabeled images that a test may modify."""
    return shutil.copytree(shapes_directory / "pool", tmp_path / "pool")


@pytest.fixture
def training_overrides(shapes_directory, tmp_path):
    """Overrides for a tiny self-training run."""
    return TINY_OVERRIDES | {
        "DATASETS.TRAIN": shapes_directory / "labeled.json",
        "DATASETS.TEST": shapes_directory / "val.json",
        "DATASETS.UNLABELED": shapes_directory / "pool",
        "SELFTRAIN.THRESHOLD": 0,
        "TEST.DETECTIONS_PER_IMAGE": 10,
        "OUTPUT_DIR": tmp_path / "run",
    }


@pytest.fixture(scope="session")
def teacher_directory(shapes_directory, tmp_path_factory):
    """The run directory of a detector trained for long enough to output detections."""
    directory = tmp_path_factory.mktemp("teacher")
    overrides = {
        "MODEL.BACKBONE.ARCH": "test_resnet",
        "DATASETS.TRAIN": shapes_directory / "labeled.json",
        "INPUT": {"SIZE": 64, "WORK_SIZE": 64},
        "MODEL.DEVICE": "cpu",
        "SOLVER.MAX_ITER": 150,
        "OUTPUT_DIR": directory,
    }
    selftrain_det.train("demo", overrides)
    return directory


@pytest.fixture
def voting_model_directory(teacher_directory, tmp_path):
    """A copy of `teacher_directory` with BOX_VOTING enabled."""
    directory = shutil.copytree(teacher_directory, tmp_path / "voting")
    config = directory / "config.yaml"
    config.write_text(config.read_text().replace("BOX_VOTING: false", "BOX_VOTING: true"))
    return directory


@pytest.fixture
def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
