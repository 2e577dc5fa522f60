import io
import tarfile

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

import selftrain_det
from selftrain_det.data.images import read_image
from selftrain_det.data.pools import scan_images
from selftrain_det.utils.errors import UserError
from support import generate_image, read_json, run_cli, write_json


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_parquet(path, members):
    rows = [{"image": {"bytes": x, "path": name}, "label": 1} for name, x in members.items()]
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
    return path


def write_video(path, frames, codec="h264", rotation=0):
    with av.open(path, "w") as output:
        stream = output.add_stream(codec, 10, {"g": "12", "qmax": "20" if codec == "h264" else "4"})
        stream.height, stream.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())
    return path


def generate_moving_square(count):
    frames = np.repeat(np.asarray(generate_image(0, (160, 96)))[None], count, axis=0)
    for index, frame in enumerate(frames):
        frame[40:52, 2 * index : 2 * index + 12] = 255
    return frames


@pytest.fixture
def members(shapes_directory):
    return {path.name: path.read_bytes() for path in sorted(shapes_directory.glob("pool/*"))}


@pytest.mark.parametrize("write, suffix", [(write_tar, "tar"), (write_parquet, "parquet")])
def test_shards_are_labeled_like_a_directory(
    write, suffix, members, teacher_directory, shapes_directory, tmp_path
):
    (pool := tmp_path / "pool").mkdir()
    items = list(members.items())
    write(pool / f"a.{suffix}", dict(items[:10]))
    selftrain_det.label(teacher_directory, pool, tmp_path / "store")
    write(pool / f"b.{suffix}", dict(items[10:]) | {"damaged.jpg": b"no image"})
    for shard in ("0/2", "1/2"):
        store = selftrain_det.label(teacher_directory, pool, tmp_path / "store", shard=shard)
    expected = selftrain_det.label(teacher_directory, shapes_directory / "pool", tmp_path / "plain")
    assert store.read().boxes == pytest.approx(expected.read().boxes, abs=1e-3)
    assert [name.partition("/")[0] for name in store.get_skipped()] == [f"b.{suffix}"]
    assert len(list(pool.iterdir())) == 2
    write(pool / f"a.{suffix}", dict(zip(members, reversed(members.values()), strict=False)))
    with pytest.raises(UserError, match="have changed"):
        selftrain_det.label(teacher_directory, pool, tmp_path / "store")


def test_rows_are_read_in_any_order(members, shapes_directory, tmp_path):
    files = scan_images([write_parquet(tmp_path / "a.parquet", members)])
    for index in np.random.default_rng(0).permutation(len(files)):
        expected = read_image(shapes_directory / f"pool/{index:04}.jpg").image
        assert read_image(files.get_path(index)).image.tobytes() == expected.tobytes()


def test_student_trains_on_a_shard_without_its_labeled_images(
    members, training_overrides, shapes_directory, tmp_path
):
    labeled = {"../copy.jpg": (shapes_directory / "labeled/0000.jpg").read_bytes(), "a.txt": b""}
    shard = write_tar(tmp_path / "a.tar", members | labeled)
    selftrain_det.train("base/paper", training_overrides | {"DATASETS.UNLABELED": shard})
    assert "pseudo boxes in 16 images" in (tmp_path / "run/log.txt").read_text()


def test_damaged_containers_are_listed(members, shapes_directory, tmp_path):
    content = write_tar(tmp_path / "whole.tar", members).read_bytes()
    (tmp_path / "cut.tar").write_bytes(content[:20_000])
    for name in ("a.mp4", "a.parquet", "a.tar.gz"):
        (tmp_path / name).write_bytes(b"not that format")
        with pytest.raises(UserError, match=f"Cannot read .*{name}"):
            scan_images([tmp_path / name])
    pq.write_table(pa.table({"caption": ["a"]}), tmp_path / "table.parquet")
    data = selftrain_det.check(shapes_directory / "labeled.json", unlabeled=tmp_path)
    files = {x.file.removeprefix(f"{tmp_path}/").partition("/")[0] for x in data.problems}
    assert files == {"cut.tar", "a.mp4", "a.parquet", "a.tar.gz"}
    assert 16 < len(data.unlabeled) < 32


@pytest.mark.parametrize("name, codec", [("a.mp4", "h264"), ("a.avi", "mpeg4"), ("a.mts", "h264")])
def test_video_is_sampled_and_read_in_any_order(name, codec, tmp_path):
    moving = generate_moving_square(40)
    frames = [
        *moving,
        *[moving[-1]] * 30,
        *(np.asarray(generate_image(n, (160, 96))) for n in (1, 2)),
    ]
    path = write_video(tmp_path / name, frames, codec)
    numbers = [int(name[-12:-4]) for name in scan_images([tmp_path]).names.to_pylist()]
    assert numbers == [*range(0, 41, 5), 70, 71]
    with av.open(path) as file:
        expected = [frame.to_image() for frame in file.decode(video=0)]
    files = scan_images([path], all_frames=True)
    for index in np.random.default_rng(0).permutation(len(frames))[:25]:
        assert read_image(files.get_path(index)).image.tobytes() == expected[index].tobytes()


def test_rotated_video_is_upright(tmp_path):
    frames = generate_moving_square(2)
    files = scan_images([write_video(tmp_path / "a.mp4", frames, rotation=-90)])
    pixels = np.asarray(read_image(files.get_path(0)).image, float)
    assert np.abs(pixels - np.rot90(frames[0], -1)).mean() < 6


def test_damaged_frame_is_skipped_and_listed(teacher_directory, tmp_path):
    path = write_video(tmp_path / "a.mp4", generate_moving_square(40))
    with av.open(path) as file:
        packet = list(file.demux(video=0))[15]
        content = bytearray(path.read_bytes())
        content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    store = selftrain_det.label(teacher_directory, path, tmp_path / "store")
    assert set(store.get_skipped().values()) == {"the frame is damaged"}
    assert len(store.read()) >= 6


def test_predict_writes_a_video_with_every_frame(teacher_directory, shapes_directory, tmp_path):
    frame = np.asarray(read_image(shapes_directory / "labeled/0000.jpg").image)
    video, output = write_video(tmp_path / "a.mp4", [frame] * 12), tmp_path / "out"
    run_cli("predict", "--model", teacher_directory, "--images", video, "--output", output)
    assert len(read_json(output / "predictions.json")["images"]) == 12
    with av.open(output / "pictures/a.mp4") as file:
        assert file.streams.video[0].average_rate == 10
        drawn = [x.to_ndarray(format="rgb24") for x in file.decode(video=0)]
    assert len(drawn) == 12
    assert np.abs(drawn[-1] - frame.astype(float)).max() > 100


def test_dataset_is_a_pool_whatever_its_boxes(shapes_directory, tmp_path, monkeypatch):
    expected = sorted(shapes_directory.glob("pool/*"))
    (tmp_path / "pool").symlink_to(shapes_directory / "pool")
    images = read_json(shapes_directory / "pool.json")["images"]
    for document in ({"images": images}, {"images": images, "annotations": ["malformed"]}):
        files = scan_images([write_json(tmp_path / "info.json", document)])
        assert [files.get_path(n).resolve() for n in range(len(files))] == expected
    monkeypatch.setitem(DatasetCatalog.data, "pool_set", lambda: [{"file_name": expected[3]}])
    MetadataCatalog.get("pool_set").thing_classes = ["a"]
    assert scan_images(["pool_set"]).get_path(0) == expected[3]
