import os
import shutil
import signal

import numpy as np
import pytest

import selftrain_det
from selftrain_det import UserError
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.labeled import load_labeled
from selftrain_det.engine.predictor import Predictor
from selftrain_det.selftraining import labeling, store_parts
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.structures.dataset import Detections
from selftrain_det.utils.errors import Interrupted
from selftrain_det.utils.shard import Shard
from support import (
    read_json,
    run_cli,
    run_cli_expecting_error,
    save_image,
    start_cli_process,
    write_json,
)


@pytest.fixture(scope="module")
def complete_store(teacher_directory, shapes_directory, tmp_path_factory):
    return selftrain_det.label(
        teacher_directory, shapes_directory / "pool", tmp_path_factory.mktemp("complete_store")
    )


@pytest.fixture
def detected_samples(monkeypatch):
    """Records every sample passed to Predictor.detect."""
    samples, detect = [], Predictor.detect
    monkeypatch.setattr(
        Predictor,
        "detect",
        lambda predictor, batch: samples.extend(batch) or detect(predictor, batch),
    )
    return samples


def assert_same_labels(first, second):
    first, second = first.read(), second.read()
    assert first.names == second.names
    assert len(first.boxes)
    for column in ("offsets", "boxes", "scores", "labels"):
        assert np.array_equal(getattr(first, column), getattr(second, column))


def test_shards_merge_and_missing_shard_is_rejected(
    teacher_directory, unlabeled_directory, complete_store, training_overrides, tmp_path
):
    store = tmp_path / "store"
    for shard in ("0/3", "2/3"):
        selftrain_det.label(teacher_directory, unlabeled_directory, store, shard=shard)
    with pytest.raises(UserError, match="shard 1/3"):
        selftrain_det.train("base/paper", training_overrides | {"SELFTRAIN.LABELS": store})
    assert_same_labels(
        selftrain_det.label(teacher_directory, unlabeled_directory, store, shard="1/3"),
        complete_store,
    )


def test_labeling_is_incremental_and_lists_unreadable_images(
    teacher_directory, unlabeled_directory, tmp_path, detected_samples
):
    selftrain_det.label(teacher_directory, unlabeled_directory, tmp_path / "store")
    save_image(unlabeled_directory / "more/new.png")
    (unlabeled_directory / "broken.jpg").touch()
    store = selftrain_det.label(teacher_directory, unlabeled_directory, tmp_path / "store")
    assert len(detected_samples) == len(store.read()) == 17
    assert list(store.get_skipped()) == ["broken.jpg"]


def test_interrupted_labeling_resumes(
    teacher_directory, unlabeled_directory, complete_store, tmp_path, monkeypatch
):
    append = LabelStore.append
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(labeling, "_SECONDS_PER_PART", 0)
        patch.setattr(
            LabelStore, "append", lambda *x: append(*x) or signal.raise_signal(signal.SIGTERM)
        )
        selftrain_det.label(teacher_directory, unlabeled_directory, tmp_path / "store")
    assert 0 < len(LabelStore(tmp_path / "store").read(partial=True)) < 16
    assert_same_labels(
        selftrain_det.label(teacher_directory, unlabeled_directory, tmp_path / "store"),
        complete_store,
    )


def test_interrupted_merge_duplicates_no_image(complete_store, tmp_path):
    store_copy = LabelStore(shutil.copytree(complete_store.directory, tmp_path / "store"))
    old_parts = list(store_parts.list_live_parts(store_copy.directory))
    store_parts.write_part(
        store_copy.directory,
        store_parts.read_columns(old_parts, store_parts.SCHEMA.names),
        replaces=old_parts,
    )
    assert sum(store_parts.list_live_parts(store_copy.directory).values()) == 16
    assert_same_labels(store_copy, complete_store)


@pytest.mark.parametrize(
    "corrupt_part, message", [(os.remove, "missing"), (lambda x: os.truncate(x, 99), "damaged")]
)
def test_missing_or_corrupt_part_is_detected(complete_store, tmp_path, corrupt_part, message):
    store_copy = LabelStore(shutil.copytree(complete_store.directory, tmp_path / "store"))
    corrupt_part(next(store_copy.directory.glob("part-*")))
    with pytest.raises(UserError, match=message):
        store_copy.read()


def test_changed_teacher_images_or_settings_are_rejected(
    teacher_directory, unlabeled_directory, training_overrides, tmp_path
):
    store = selftrain_det.label(
        teacher_directory, unlabeled_directory, tmp_path / "store"
    ).directory
    selftrain_det.train(
        "base/paper", training_overrides | {"DATASETS.UNLABELED": (), "DATASETS.TEST": ()}
    )
    with pytest.raises(UserError, match="different teacher"):
        selftrain_det.label(tmp_path / "run", unlabeled_directory, store)
    with pytest.raises(UserError, match="other settings"):
        selftrain_det.label(teacher_directory, unlabeled_directory, store, flips="horizontal")
    os.utime(unlabeled_directory / "0001.jpg", (1, 1))
    selftrain_det.label(teacher_directory, unlabeled_directory, store)
    save_image(unlabeled_directory / "0001.jpg")
    with pytest.raises(UserError, match="0001.jpg"):
        selftrain_det.label(teacher_directory, unlabeled_directory, store)


def test_newer_format_version_is_rejected(complete_store, tmp_path):
    write_json(tmp_path / "store.json", complete_store.manifest | {"format_version": 3})
    with pytest.raises(UserError, match="format version 3"):
        LabelStore(tmp_path).read()


def test_min_stored_score_is_lower_of_default_and_threshold(
    teacher_directory, unlabeled_directory, complete_store, tmp_path
):
    low_threshold_store = selftrain_det.label(
        teacher_directory, unlabeled_directory, tmp_path / "store", threshold=0.01
    )
    assert (
        0.01
        <= low_threshold_store.read().scores.min()
        < 0.05
        <= complete_store.read().scores.min()
        < 0.1
    )


@pytest.mark.parametrize(
    "export_format, dataset_path", [("coco", "out.json"), ("yolo", "out/data.yaml")]
)
def test_export_includes_every_image_and_never_overwrites(
    complete_store, tmp_path, capsys, export_format, dataset_path
):
    threshold = float(np.sort(complete_store.read().scores)[-5])
    output = tmp_path / dataset_path.split("/")[0]
    command = [
        "labels",
        "export",
        complete_store.directory,
        "--format",
        export_format,
        "--output",
        output,
    ]
    run_cli(*command, "--threshold", threshold)
    stored = complete_store.read(threshold)
    exported, _ = load_labeled(
        tmp_path / dataset_path, stored.root if export_format == "coco" else None
    )
    assert (len(exported), len(exported.boxes)) == (16, 5)
    assert exported.boxes == pytest.approx(stored.boxes, abs=1e-3)
    assert "already exists" in run_cli_expecting_error(capsys, *command)


def test_import_export_round_trip(shapes_directory, tmp_path, capsys):
    ground_truth = read_json(shapes_directory / "pool.json")
    ground_truth["categories"][0]["name"] = "<script>x</script>"
    ground_truth["annotations"] = [
        box for box in ground_truth["annotations"] if box["image_id"] != 2
    ]
    labels = write_json(shapes_directory / "perfect.json", ground_truth)
    results = write_json(
        tmp_path / "detections.json", [box | {"score": 0.9} for box in ground_truth["annotations"]]
    )
    store, output = tmp_path / "store", tmp_path / "out.json"
    run_cli(
        "labels",
        "import",
        results,
        "--index",
        labels,
        "--images",
        shapes_directory / "pool",
        "--output",
        store,
    )
    run_cli("labels", "export", store, "--format", "coco", "--output", output)
    assert len(read_json(output)["images"]) == 16
    assert selftrain_det.evaluate(labels, tmp_path / "scores", predictions=output)["AP"] == 100
    run_cli("labels", "show", store)
    assert "16 of 16 images" in capsys.readouterr().out
    for page in (store / "report.html", tmp_path / "scores/report.html"):
        assert "&lt;script&gt;" in page.read_text()
        assert "<script" not in page.read_text()


def test_two_torchrun_nodes_match_single_process(
    teacher_directory, unlabeled_directory, complete_store, tmp_path, free_port
):
    rendezvous_arguments = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    command = (
        "label",
        "--model",
        teacher_directory,
        "--images",
        unlabeled_directory,
        "--output",
        tmp_path / "store",
    )
    nodes = [
        start_cli_process(
            *command,
            launcher=["-m", "torch.distributed.run", *rendezvous_arguments, f"--node-rank={rank}"],
        )
        for rank in range(2)
    ]
    for node in nodes:
        assert node.wait() == 0, node.stderr.read()
    assert_same_labels(LabelStore(tmp_path / "store"), complete_store)


def test_masks_stay_with_their_boxes_across_parts_and_thresholds(tmp_path):
    """Each mask's text is its box's score, and 80 images fill several row groups."""
    rng, store = np.random.default_rng(0), LabelStore(tmp_path / "store")
    files = ImageFiles.stat(tmp_path, [f"{index:02}.jpg" for index in range(80)])
    origin = {"classes": ["a"], "category_ids": [1], "settings": {"masks": True}}

    def generate_detections(count):
        scores = rng.random(count, np.float32)
        masks = [{"size": [4, 4], "counts": str(score)} for score in scores]
        return Detections((4, 4), np.ones((count, 4)), scores, np.zeros(count), masks=masks)

    def assert_aligned():
        labels = store.read(0.4, partial=True).take(rng.permutation(80))
        labels = labels.select_boxes(labels.scores < 0.9)
        assert labels.masks.read() == list(map(str, labels.scores)) != []

    with store.open_shard(origin, files, Shard()):
        for part in rng.permutation(80).reshape(2, -1):
            store.append(files, {index: generate_detections(rng.integers(4)) for index in part})
        assert_aligned()
    assert len(list(store.directory.glob("*.parquet"))) == 1
    assert_aligned()
