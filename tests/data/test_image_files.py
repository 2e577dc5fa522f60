import shutil

import pytest
from PIL import Image, ImageDraw

from selftrain_det import UserError, check
from selftrain_det.data import duplicates, metadata
from selftrain_det.data.image_files import OUTPUT_MARKER
from selftrain_det.data.loader import Stream, Workers, iterate_batches
from selftrain_det.data.pools import scan_images
from support import SHARED_DIRECTORY, read_json, requires_shared_data, save_image, write_json


def test_every_real_image_is_listed_once(tmp_path):
    names = ["a/x.JPG", "b c/x.JPG", "b c/猫.png", "x.jpeg"]
    unlabeled = tmp_path / "pool"
    for name in [*names, "._x.jpeg", ".cache/y.jpg", "../beside/z.jpg"]:
        save_image(unlabeled / name, format="JPEG")
    (unlabeled / "notes.txt").touch()
    (unlabeled / ".DS_Store").touch()
    for link, target in {"a/loop": "..", "up": "..", "0": "a", "again.jpg": "x.jpeg"}.items():
        (unlabeled / link).symlink_to(target)
    assert scan_images([unlabeled, unlabeled / "a"]).names.to_pylist() == names
    assert scan_images([unlabeled, tmp_path / "beside"]).names.to_pylist() == [
        "../beside/z.jpg",
        *names,
    ]


def test_marked_output_is_skipped_unless_given(tmp_path):
    for name in ("a.jpg", "predictions/drawings/a.jpg"):
        save_image(tmp_path / name)
    (tmp_path / "predictions" / OUTPUT_MARKER).touch()
    (tmp_path / "link").symlink_to("predictions")
    assert scan_images([tmp_path]).names.to_pylist() == ["a.jpg"]
    assert scan_images([tmp_path / "predictions"]).names.to_pylist() == ["drawings/a.jpg"]


def test_scan_reads_path_list(tmp_path):
    first, second = save_image(tmp_path / "in/a.jpg"), save_image(tmp_path / "in/b c.jpg")
    (tmp_path / "list.txt").write_text(f"\ufeff{first}\r\n\r\nin\\b c.jpg\r\n{second}")
    assert scan_images([tmp_path / "list.txt"]).names.to_pylist() == ["in/a.jpg", "in/b c.jpg"]


def test_scan_of_empty_directory_raises(tmp_path):
    with pytest.raises(UserError, match="no images"):
        scan_images([tmp_path])


def test_duplicates_are_excluded_and_cached(shapes_directory, tmp_path, monkeypatch):
    shutil.copy(shapes_directory / "val/0001.jpg", tmp_path / "renamed.jpg")
    with Image.open(shapes_directory / "labeled/0002.jpg") as image:
        image.save(tmp_path / "recoded.jpg", quality=60)
        image.resize((128, 128)).save(tmp_path / "larger.png")
        ImageDraw.Draw(image).rectangle((2, 2, 6, 6), "white")
        image.save(tmp_path / "similar.png")
    (tmp_path / "empty.jpg").touch()

    def run_check():
        return check(
            shapes_directory / "labeled.json", val=shapes_directory / "val.json", unlabeled=tmp_path
        )

    assert run_check().unlabeled.names.to_pylist() == ["similar.png"]
    assert len(run_check().problems) == 4
    (tmp_path / "empty.jpg").unlink()
    first = run_check().as_json()
    for module in (metadata, duplicates):
        monkeypatch.setattr(module, "read_image", None)
    assert run_check().as_json() == first


def test_validation_images_are_excluded_from_training(shapes_directory, tmp_path):
    subset = read_json(shapes_directory / "labeled.json")
    subset["images"] = subset["images"][:3]
    subset["annotations"] = [a for a in subset["annotations"] if a["image_id"] <= 3]
    data = check(
        shapes_directory / "labeled.json",
        val=write_json(tmp_path / "val.json", subset),
        images=shapes_directory,
    )
    assert (len(data.labeled), len(data.problems)) == (9, 3)


@requires_shared_data
def test_similar_circuit_boards_are_not_duplicates():
    root = SHARED_DIRECTORY / "datasets/deeppcb"
    data = check(root / "labeled.json", val=root / "val.json", unlabeled=root / "unlabeled")
    assert len(data.unlabeled) == 970


def test_batches_do_not_depend_on_workers_ranks_or_the_first_step():
    streams = {"a": Stream(6, 4, lambda item, rng: (item, rng.random()))}

    def collect_batches(steps, **options):
        return [batch["a"] for batch in iterate_batches(streams, 5, steps, **options)]

    expected = collect_batches(range(3))
    assert collect_batches(range(3), workers=Workers(3)) == expected
    assert collect_batches(range(1, 3)) == expected[1:]
    assert collect_batches(range(3), rank=1, world_size=2) == [batch[1::2] for batch in expected]
    assert sorted(item for item, _ in (expected[0] + expected[1])[:6]) == list(range(6))


def test_second_source_resolves_when_first_is_symlink(tmp_path):
    save_image(tmp_path / "disk/deep/a.jpg")
    other = save_image(tmp_path / "more/b.jpg")
    (tmp_path / "link").symlink_to(tmp_path / "disk/deep")
    unlabeled = scan_images([tmp_path / "link", other.parent])
    assert (unlabeled.get_path(0), unlabeled.file_sizes[0]) == (other, other.stat().st_size)
