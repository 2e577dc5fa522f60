"""Links near-duplicate labeled images: copies, and neighboring frames of a video.

Two images are linked if they are duplicates, or if their pixels correlate after a small shift and
their boxes agree. Pixels alone would link distinct images with a common background.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from selftrain_det.data.box_layouts import BoxLayouts
from selftrain_det.data.duplicates import DuplicateMatcher
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.metadata import (
    SIGNATURE_SIZE,
    ImageMetadata,
    read_dataset_metadata,
)
from selftrain_det.data.paths import get_cache_directory
from selftrain_det.data.thumbnails import is_same_scene, read_thumbnail
from selftrain_det.structures.dataset import DetectionDataset, compute_offsets
from selftrain_det.utils.file_io import compute_hash, join_path, read_json, write_json
from selftrain_det.utils.parallel import count_usable_cores
from selftrain_det.utils.progress import map_with_progress

# Increment this when the results change; it invalidates the cached ones.
_CACHE_VERSION = 1
_MIN_SIGNATURE_CORRELATION = 0.6
# In gray levels: the deviation of an image without content, and the error of a copy's signature.
_MAX_FLAT_DEVIATION, _MAX_SIGNATURE_ERROR = 1.5, 3
# Chance links per image. Far below 1, they cannot chain distinct images into large groups.
_MAX_EXPECTED_CHANCE_LINKS = 0.25


def group_near_duplicates(dataset: DetectionDataset) -> np.ndarray:
    """Return (N,) group indices from 0; images that a chain of links connects share a group."""
    return _label_components(_find_links([dataset]), len(dataset))


def find_near_duplicates(first: DetectionDataset, second: DetectionDataset) -> dict[int, int]:
    """Map the index of each image of `first` that has a near-duplicate in `second` to its index."""
    return {i: j - len(first) for i, j in sorted(_find_links([first, second]).tolist())}


def _find_links(datasets: Sequence[DetectionDataset]) -> np.ndarray:
    """Return (L, 2) links, as indices into the concatenated `datasets`.

    For one dataset, the links span each group. For two, they lead from the first to the second.
    """
    metadata, layouts = _read_metadata(datasets), _normalize_boxes(datasets)
    boundary = len(datasets[0]) if len(datasets) > 1 else 0
    key = compute_hash(metadata.compute_fingerprint(), str(boundary), *map(np.ravel, layouts))
    cache_path = get_cache_directory() / f"near-duplicates-{_CACHE_VERSION}-{key}.json"
    with suppress(OSError, ValueError):
        return np.array(read_json(cache_path), int).reshape(-1, 2)
    links = _compute_links(metadata, layouts, boundary)
    with suppress(OSError):
        write_json(cache_path, links, indent=None)
    return np.array(links, int).reshape(-1, 2)


def _compute_links(
    metadata: ImageMetadata, layouts: BoxLayouts, boundary: int
) -> list[tuple[int, int]]:
    """Link images; with a nonzero `boundary`, only those below it to those from it on."""
    image_count = len(metadata.files)
    pairs, is_consecutive = _propose_pairs(metadata, layouts, boundary)
    correlations, median_errors, max_errors = _compare_signatures(metadata.signatures, pairs)
    is_eligible = ((pairs[:, 0] < boundary) & (pairs[:, 1] >= boundary)) | (boundary == 0)
    may_be_copy = is_eligible & (max_errors <= _MAX_SIGNATURE_ERROR)
    rows = np.flatnonzero(
        may_be_copy | (is_eligible & (correlations >= _MIN_SIGNATURE_CORRELATION))
    )
    rows = rows[np.argsort(-correlations[rows], kind="stable")]
    p_values = layouts.compute_p_values(pairs[rows])
    # The more images a pair was selected from, the more layouts agree by chance. The agreement
    # must be significant among the images with the same background, and is strong if among all.
    backgrounds = _label_components(pairs[median_errors <= 1], image_count)
    background_sizes = np.bincount(backgrounds)[backgrounds[pairs[rows, 0]]]
    trial_counts = np.where(
        is_consecutive[rows], 1, np.broadcast_arrays(background_sizes, image_count)
    )
    is_significant, is_strong = p_values * trial_counts <= _MAX_EXPECTED_CHANCE_LINKS
    keep = is_significant | ~np.diff(layouts.offsets)[pairs[rows]].any(axis=1)
    links = _Links(image_count, is_transitive=not boundary)
    _link_similar_images(links, metadata, pairs[rows[keep]], is_strong[keep])
    _link_duplicates(links, metadata, pairs[may_be_copy])
    return links.pairs


class _Links:
    """The accepted pairs. It tells which further pairs could change the result."""

    def __init__(self, image_count: int, *, is_transitive: bool) -> None:
        self.pairs: list[tuple[int, int]] = []
        self.groups, self.is_transitive = DisjointSet(range(image_count)), is_transitive

    def is_needed(self, first: int, second: int) -> bool:
        if self.is_transitive:
            return not self.groups.connected(first, second)
        return self.groups.subset_size(first) == 1

    def add(self, first: int, second: int) -> None:
        self.pairs.append((first, second))
        self.groups.merge(first, second)


def _read_metadata(datasets: Sequence[DetectionDataset]) -> ImageMetadata:
    """Return the metadata of the concatenated `datasets`, with absolute file names."""
    parts = [read_dataset_metadata(x) for x in datasets]
    names = [join_path(x.root.absolute(), name) for x in datasets for name in x.names.to_pylist()]
    file_sizes = np.concatenate([part.files.file_sizes for part in parts])
    modified = np.concatenate([part.files.modification_times for part in parts])
    return replace(
        parts[0],
        files=ImageFiles(Path("/"), pa.array(names, pa.string()), file_sizes, modified),
        sizes=np.concatenate([part.sizes for part in parts]),
        orientations=np.concatenate([part.orientations for part in parts]),
        signatures=np.concatenate([part.signatures for part in parts]),
    )


def _normalize_boxes(datasets: Sequence[DetectionDataset]) -> BoxLayouts:
    parts = []
    for dataset in datasets:
        images = dataset.image_indices
        boxes = dataset.boxes / np.tile(dataset.sizes.clip(min=1), 2)[images]
        parts.append(boxes[np.lexsort((-dataset.box_sizes.prod(axis=1), images))])
    counts = np.concatenate([np.diff(dataset.offsets) for dataset in datasets])
    return BoxLayouts(np.concatenate(parts, dtype=np.float32), compute_offsets(counts))


def _propose_pairs(
    metadata: ImageMetadata, layouts: BoxLayouts, boundary: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return O(N) ascending index pairs, and whether each pair's file names are consecutive."""
    indices, image_count = metadata.readable, len(metadata.files)
    names = metadata.files.names.to_pylist()
    keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
    by_name = np.array(sorted(indices, key=keys.__getitem__), int)
    by_file_size = indices[
        np.lexsort((*metadata.signatures[indices].T[::9], metadata.files.file_sizes[indices]))
    ]
    consecutive = [np.stack([by_name[:-gap], by_name[gap:]], axis=1) for gap in (1, 2)]
    proposals = [np.stack([by_file_size[:-1], by_file_size[1:]], axis=1)]
    # Low frequencies, normalized, change little with exposure, noise and small shifts.
    signatures = metadata.signatures.reshape(-1, SIGNATURE_SIZE, SIGNATURE_SIZE).astype(np.float32)
    is_low = np.isin(np.add.outer(*[np.arange(SIGNATURE_SIZE)] * 2), (1, 2, 3, 4))
    appearance = dctn(signatures, axes=(1, 2), norm="ortho")[:, is_low]
    appearance /= np.linalg.norm(appearance, axis=1, keepdims=True) + SIGNATURE_SIZE
    for features in (appearance, layouts.compute_features()):
        proposals += _find_neighbors_at_all_scales(features, indices)
        if boundary:
            proposals.append(
                _find_neighbors(features, indices[indices < boundary], indices[indices >= boundary])
            )

    def encode(parts: list[np.ndarray]) -> np.ndarray:
        first, second = np.concatenate(parts).T
        return (np.minimum(first, second) * image_count + np.maximum(first, second))[
            first != second
        ]

    codes = np.unique(encode(consecutive + proposals))
    return np.stack(np.divmod(codes, image_count), axis=1), np.isin(codes, encode(consecutive))


def _find_neighbors_at_all_scales(
    features: np.ndarray, indices: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the neighbors within random halves, quarters and so on of `indices`.

    In a burst of almost identical frames, each frame's nearest neighbors all lie in that burst.
    """
    indices = np.random.default_rng(0).permutation(indices)
    neighbor_count = int(np.clip(200_000 // max(len(indices), 1), 4, 32))
    while len(indices) > 1:
        yield _find_neighbors(features, indices, indices, neighbor_count + 1)
        indices = indices[: len(indices) // 2]


def _find_neighbors(
    features: np.ndarray, queries: np.ndarray, targets: np.ndarray, neighbor_count: int = 16
) -> np.ndarray:
    """Return (P, 2) pairs of each of `queries` with its approximately nearest `targets`."""
    if not len(queries) or not len(targets):
        return np.empty((0, 2), int)
    # A k-d tree cannot partition identical points, and would search them in quadratic time.
    features = features + np.random.default_rng(0).random(features.shape, np.float32) * 1e-4
    ranks = np.arange(min(neighbor_count, len(targets))) + 1
    tree = KDTree(features[targets])
    _, nearest = tree.query(features[queries], ranks, eps=2, workers=count_usable_cores())
    return np.stack([queries.repeat(len(ranks)), targets[nearest.ravel()]], axis=1)


def _compare_signatures(signatures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return (3, P): the correlation, median error without the offset, and maximum error."""
    centered = signatures - signatures.mean(axis=1, keepdims=True, dtype=np.float32)
    normalized = centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-3)
    is_flat = centered.std(axis=1) <= _MAX_FLAT_DEVIATION
    results, middle = [], signatures.shape[1] // 2
    for chunk in np.array_split(pairs, 1 + len(pairs) // 8192):
        correlations = np.einsum("ij,ij->i", *normalized[chunk.T])
        correlations[is_flat[chunk].all(axis=1)] = 1
        errors = np.sort(np.subtract(*signatures[chunk.T], dtype=np.int16), axis=1)
        median_errors = np.sort(np.abs(errors - errors[:, [middle]]), axis=1)[:, middle]
        results.append([correlations, median_errors, np.maximum(-errors[:, 0], errors[:, -1])])
    return np.hstack(results)


def _label_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _link_similar_images(
    links: _Links, metadata: ImageMetadata, pairs: np.ndarray, boxes_agree: np.ndarray
) -> None:
    """Link the `pairs` that show the same scene."""
    indices = np.unique(pairs).tolist()
    paths = [metadata.files.get_path(index) for index in indices]
    decoded = map_with_progress("Reading similar images", read_thumbnail, paths)
    thumbnails = dict(zip(indices, decoded, strict=True))
    for (first, second), agree in zip(pairs.tolist(), boxes_agree, strict=True):
        if links.is_needed(first, second) and is_same_scene(
            thumbnails[first], thumbnails[second], boxes_agree=agree
        ):
            links.add(first, second)


def _link_duplicates(links: _Links, metadata: ImageMetadata, pairs: np.ndarray) -> None:
    """Link the `pairs`, sorted by their first index, that are copies, whatever their boxes."""
    pairs = pairs[[links.is_needed(*pair) for pair in pairs.tolist()]].reshape(-1, 2)
    matcher = DuplicateMatcher(metadata, np.unique(pairs))
    indices, starts = np.unique(pairs[:, 0], return_index=True)
    queries = list(zip(indices.tolist(), np.split(pairs[:, 1], starts)[1:], strict=True))
    matches = map_with_progress(
        "Comparing similar images", lambda query: matcher.match(metadata, *query), queries
    )
    for (index, _), match in zip(queries, matches, strict=True):
        if match is not None:
            links.add(index, match)
