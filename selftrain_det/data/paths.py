"""Resolves the paths in configs and label files."""

import os
from pathlib import Path

from selftrain_det.utils.errors import UserError

DEMO_HINT = "To try the pipeline without any data, run `make demo` or `selftrain-det demo`."


def get_datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser().absolute()


def get_cache_directory() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home) / "selftrain_det" / "v2"


def _list_candidate_paths(spec: str | Path) -> list[Path]:
    path = Path(spec).expanduser()
    return list(dict.fromkeys(Path(os.path.abspath(p)) for p in (path, get_datasets_root() / path)))


def find_path(spec: str | Path) -> Path | None:
    """Resolve `spec` against the working directory, then against DETECTRON2_DATASETS."""
    return next((path for path in _list_candidate_paths(spec) if path.exists()), None)


def build_not_found_error(description: str, spec: str | Path, hint: str = "") -> UserError:
    candidates = " and ".join(map(str, _list_candidate_paths(spec)))
    return UserError(
        f"Cannot find {description} {spec}. Looked for {candidates}.{hint} "
        f"Fix the path, or set DETECTRON2_DATASETS to your datasets directory. {DEMO_HINT}"
    )


def normalize_path(name: str) -> str:
    """Strip quotes and convert Windows separators in a path from a label file or list."""
    return name.strip().strip('"').replace("\\", "/")
