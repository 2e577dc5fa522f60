"""Writes copies of images and videos with their detections."""

import errno
import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from selftrain_det.data.containers import find_container
from selftrain_det.data.drawing import draw_detections
from selftrain_det.data.file_names import is_video_name
from selftrain_det.data.images import UnreadableImageError, read_image
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import format_truncated_list
from selftrain_det.utils.file_io import shorten_file_name, write_atomically
from selftrain_det.utils.progress import map_with_progress

logger = logging.getLogger(__name__)
_MAX_JPEG_SIZE = 65_500


def write_drawings(
    dataset: DetectionDataset, directory: Path, intensity_range: IntensityRange
) -> None:
    """Write a JPEG for each image and an MP4 for each video, unless it exists or cannot be."""

    def draw_image(index: int) -> Image.Image:
        image = read_image(dataset.get_path(index), None, intensity_range).image
        draw_detections(image, dataset.get_detections(index), dataset.classes)
        return image

    def write_drawing(job: tuple[Path | None, list[int]]) -> str:
        """Return an error message, or an empty string."""
        (video, indices), name = job, dataset.get_name(job[1][0])
        name, suffix = (str(Path(name).parent), ".mp4") if video else (name, ".jpg")
        path = directory / name.replace("../", "__/")
        # a.png and a.jpg must not share a drawing.
        file_name = path.name if path.suffix.lower() == suffix else path.name + suffix
        if (path := path.with_name(shorten_file_name(file_name))).exists():
            return ""
        try:
            with write_atomically(path, sync=False) as temporary_path:
                if video:
                    times = [int(dataset.get_path(index).stem) for index in indices]
                    _write_video(
                        temporary_path, video, zip(times, map(draw_image, indices), strict=True)
                    )
                else:
                    (image := draw_image(indices[0])).thumbnail((_MAX_JPEG_SIZE, _MAX_JPEG_SIZE))
                    image.save(temporary_path, "JPEG", quality=90)
        except (UnreadableImageError, OSError, ValueError, Image.DecompressionBombError) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            return f"{name} ({error})"
        return ""

    jobs = list(_group_frames(dataset))
    if errors := list(
        filter(None, map_with_progress("Drawing", write_drawing, jobs, max_workers=4))
    ):
        logger.warning(f"Could not draw {len(errors)} images: {format_truncated_list(errors, 20)}")


def _group_frames(dataset: DetectionDataset) -> Iterator[tuple[Path | None, list[int]]]:
    """Each video with the indices of its frames, and None with each other index."""

    def find_video(index: int) -> Path | None:
        parent = dataset.get_path(index).parent
        return parent if is_video_name(parent.name) and find_container(parent) == parent else None

    for video, indices in groupby(range(len(dataset)), find_video):
        group = list(indices)
        yield from [(video, group)] if video else ((None, [index]) for index in group)


def _write_video(path: Path, source: Path, frames: Iterable[tuple[int, Image.Image]]) -> None:
    """H.264 at the frame rate of `source`. Each image comes with its frame number."""
    import av

    from selftrain_det.data.containers.video import open_video

    file, original = open_video(source)
    with file, av.open(str(path), "w", format="mp4") as output:
        frame_rate = Fraction(float(original.average_rate or original.guessed_rate))
        frame_rate = frame_rate.limit_denominator(1001)
        stream = output.add_stream("h264", frame_rate, {"preset": "veryfast", "crf": "20"})
        for index, (number, image) in enumerate(frames):
            if not index:  # Chroma subsampling needs even sizes.
                stream.width, stream.height = (length + length % 2 for length in image.size)
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame.pts, frame.time_base = number, 1 / frame_rate
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
