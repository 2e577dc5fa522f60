"""What a file's name says about its content."""

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif"}
    | {".ppm", ".pgm", ".jp2"}
    # Pillow cannot decode these; listing them gets them reported instead of silently skipped.
    | {".heic", ".heif"}
)
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv")
# Compressed archives cannot be read, and are likewise listed to be reported.
_CONTAINER_SUFFIXES = (*_VIDEO_SUFFIXES, ".parquet", ".tar", ".tgz", ".tar.gz", ".tar.xz")


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_video_name(name: str) -> bool:
    return name.lower().endswith(_VIDEO_SUFFIXES)


def is_container_name(name: str) -> bool:
    """Whether such a file holds several images."""
    return name.lower().endswith(_CONTAINER_SUFFIXES)
