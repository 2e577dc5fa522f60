"""Video files, whose members are their frames."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from selftrain_det.data.containers.base import Container, Member

_SAMPLING_SECONDS = 0.5
_THUMBNAIL_SIZE = 64
# In gray levels of a thumbnail's pixel. Compression noise stays below it, and a moving object not.
_MIN_CHANGE = 12
# With this fraction of the pixels changed by three times as much, a frame starts another scene.
_CUT_FRACTION = 0.4
# Decoding on for this long is faster than seeking back to a keyframe.
_MAX_SKIP_SECONDS = 3
_CACHED_FRAME_COUNT = 16
# By FFmpeg's names. A playlist that is named like a video would open other files or URLs.
_DEMUXERS = "mov,mp4,matroska,webm,avi,mpeg,mpegts,asf,flv,ogg"


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged or in an unknown format ({error.strerror})") from error


def open_video(path: Path) -> tuple[Any, Any]:
    """The file and its first video stream."""
    with _convert_errors():
        file = av.open(f"file:{path}", container_options={"format_whitelist": _DEMUXERS})
    if not file.streams.video:
        raise ValueError("it has no video stream")
    # Frame threads would report a damaged packet at a later one.
    file.streams.video[0].thread_type = "SLICE"
    return file, file.streams.video[0]


def _decode_frames(file: Any, stream: Any) -> Iterator[av.VideoFrame | None]:
    """None stands for a frame that cannot be decoded."""
    for packet in file.demux(stream):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames = [None]
        yield from frames  # Outside the `try`: at exit, this is closed after `av` is unloaded.


class VideoContainer(Container):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._frames: Iterator[av.VideoFrame | None] = iter(())
        self._recent: deque[av.VideoFrame] = deque(maxlen=_CACHED_FRAME_COUNT)

    @cached_property
    def _video(self) -> tuple[Any, Any]:
        return open_video(self.path)

    def list_members(self) -> Iterator[Member]:
        """A frame is sampled at a cut, or after half a second if anything in it has changed."""
        file, stream = open_video(self.path)
        sampled_time, sampled, previous, count = -np.inf, np.inf, np.inf, 0
        with file, _convert_errors():
            for count, frame in enumerate(_decode_frames(file, stream), 1):
                name = f"{count - 1:08d}.jpg"
                if frame is None or frame.is_corrupt or frame.pts is None:
                    yield Member(name, error="the frame is damaged")
                    continue
                small = frame.reformat(
                    _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, "gray", interpolation="AREA"
                )
                pixels: Any = small.to_ndarray().astype(np.float32)
                is_cut = (np.abs(pixels - previous) > 3 * _MIN_CHANGE).mean() > _CUT_FRACTION
                seconds = float(frame.pts * stream.time_base)
                is_due = seconds - sampled_time > _SAMPLING_SECONDS - 1e-3
                is_sampled = (is_cut or is_due) and np.abs(pixels - sampled).max() > _MIN_CHANGE
                if is_sampled:
                    sampled_time, sampled = seconds, pixels
                previous = pixels
                yield Member(name, frame.pts, is_sampled=bool(is_sampled))
        if not count:
            raise ValueError("it has no frame")

    def read(self, member: Member) -> Image.Image:
        with _convert_errors():
            frame = self._find_frame(member.position)
        if frame is None:
            raise ValueError("the frame cannot be decoded")
        return frame.to_image().rotate(90 * round(frame.rotation / 90), expand=True)

    def _find_frame(self, timestamp: int) -> av.VideoFrame | None:
        (file, stream), recent = self._video, self._recent
        if cached := next((frame for frame in recent if frame.pts == timestamp), None):
            return cached
        skip = int(_MAX_SKIP_SECONDS / stream.time_base)
        is_near = bool(recent) and 0 < timestamp - (recent[-1].pts or 0) < skip
        # Some formats seek past the requested time, so earlier times are tried next.
        starts = [None] * is_near + [timestamp, timestamp - skip, -1]
        for start in starts:
            if start is not None:
                file.seek(max(start, 0), stream=stream)
                self._frames = _decode_frames(file, stream)
                recent.clear()
            for frame in self._frames:
                if frame is not None and frame.pts is not None:
                    recent.append(frame)
                    if frame.pts == timestamp:
                        return frame
                    if frame.pts > timestamp + skip:
                        break
        return None
