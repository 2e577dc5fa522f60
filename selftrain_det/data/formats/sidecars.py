"""Finds the images of formats that have one label file per image."""

import os
from collections.abc import Sequence
from pathlib import Path

from selftrain_det.data.formats.naming import IMAGE_DIRECTORIES, LABEL_DIRECTORIES, fold_name
from selftrain_det.data.formats.resolver import PathResolver
from selftrain_det.data.formats.source import LabelSource

_SAMPLE_SIZE = 50


def locate_sidecar_images(
    source: LabelSource, label_directory: Path, stems: Sequence[str], declared_names: Sequence[str]
) -> tuple[Path, list[str]]:
    """Return the image root and the name of each label file's image in it.

    Args:
        stems: The label files' paths in `label_directory`, without the extension.
        declared_names: The image that each label file names, or "".
    """
    resolver = PathResolver()
    name, base = label_directory.name.lower(), label_directory
    bases = [base, base.parent] if name in LABEL_DIRECTORIES else [base]
    roots = [
        root
        for parent in (reversed(bases) if name == "annotations" else bases)
        for root in (*resolver.find_directories(parent, IMAGE_DIRECTORIES), parent)
    ]
    if base.parent.name.lower() in LABEL_DIRECTORIES:  # annotations/train, images/train
        parents = resolver.find_directories(base.parent.parent, IMAGE_DIRECTORIES)
        roots += [parent / base.name for parent in parents]
    pairs = list(zip(stems, declared_names, strict=True))

    def find_matches(root: Path, stem: str, declared_name: str) -> list[str]:
        if matches := _find_image(resolver, root, stem, declared_name):
            return matches
        if source.images or "/" not in declared_name:
            return []
        parent = (label_directory / stem).parent
        matches = resolver.find_images(parent, declared_name)
        return [os.path.relpath(os.path.join(parent, match), root) for match in matches]

    sample = pairs[:: max(1, len(pairs) // _SAMPLE_SIZE)]
    root = source.images or max(
        roots, key=lambda root: sum(bool(_find_image(resolver, root, *pair)) for pair in sample)
    )
    names = []
    for stem, declared_name in pairs:
        matches = find_matches(root, stem, declared_name) or [f"{stem}.jpg"]
        if len(matches) > 1:
            message = f"{stem} matches {' and '.join(matches)}; using the last. Remove the others"
            source.report_issue("ambiguous image name", message)
        names.append(matches[-1])
    return root, names


def _find_image(resolver: PathResolver, root: Path, stem: str, declared_name: str) -> list[str]:
    directory, base_stem = os.path.split(stem)
    directories = [directory]
    parts = directory.split("/")
    for index, part in enumerate(parts):
        if part.lower() in LABEL_DIRECTORIES:
            directories += [
                "/".join(filter(None, [*parts[:index], replacement, *parts[index + 1 :]]))
                for replacement in (*IMAGE_DIRECTORIES, "")
            ]
    declared_name = os.path.basename(declared_name)
    # The declared name becomes stale when images are renamed, so the label file's stem wins.
    agrees = fold_name(os.path.splitext(declared_name)[0]) == fold_name(base_stem)
    preferred_name = base_stem + os.path.splitext(declared_name)[1] if agrees else base_stem
    for name in filter(None, (preferred_name, base_stem, declared_name)):
        for candidate in (*directories, "") if name == declared_name else directories:
            if matches := resolver.find_images(root, os.path.join(candidate, name)):
                return matches
    return []
