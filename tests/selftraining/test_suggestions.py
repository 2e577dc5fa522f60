import pytest

from selftrain_det.selftraining.suggestions import suggest_images
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from support import save_image


@pytest.fixture
def build_pool(tmp_path):
    def build(*images):
        """Each image is its seed, and the class and the score of each box."""
        records = []
        for index, (seed, boxes) in enumerate(images):
            save_image(tmp_path / f"{index}.png", seed)
            boxes = [Box(0, 0, 9, 9, label, score=score) for label, score in boxes]
            records.append(ImageRecord(index, f"{index}.png", 64, 48, boxes))
        return DetectionDataset.from_records("", tmp_path, records, ["common", "rare"], [1, 2])

    return build


def test_rare_classes_and_unrecognized_images_come_first(build_pool):
    labeled = build_pool(*[(0, [(0, 1)])] * 5)
    pool = build_pool((1, [(0, 0.99)]), (2, [(0, 0.4)]), (3, []), (4, [(1, 0.9)]))
    assert suggest_images(pool, 0.4, labeled, 3).tolist() == [3, 2, 1]


def test_only_one_of_several_copies_is_suggested(build_pool):
    labeled = build_pool((0, [(0, 1)]))
    pool = build_pool(*[(1, [(1, 0.3)])] * 4, (2, [(0, 0.6)]), (3, [(0, 0.6)]))
    assert sorted(suggest_images(pool, 0.4, labeled, 3).tolist()) == [0, 4, 5]
