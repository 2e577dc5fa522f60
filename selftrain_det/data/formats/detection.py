"""Identifies the format of a label file from its name and the ends of its content."""

import os
import re
from pathlib import Path

from selftrain_det.data.formats.csv_columns import detect_table_layout

COCO, VOC, YOLO, DARKNET, YOLO_FILES = "COCO", "Pascal VOC", "YOLO", "Darknet", "YOLO label files"
CVAT, LABELME, LABEL_STUDIO, CREATEML = "CVAT XML", "LabelMe", "Label Studio", "CreateML"
CSV, IMAGE_FOLDER = "CSV", "metadata.jsonl"

_SAMPLE_BYTES = 2**16
_FORMAT_BY_SUFFIX = {
    suffix: description
    for description, suffixes in {
        "an archive": ".zip .tar .gz .tgz .bz2 .xz .7z .rar",
        "a spreadsheet": ".xlsx .xls .ods",
        "a Parquet or Arrow table": ".parquet .arrow",
        "a MATLAB file": ".mat",
        "in the TFRecord format": ".tfrecord .tfrecords .record",
        "a SageMaker Ground Truth manifest": ".manifest",
    }.items()
    for suffix in suffixes.split()
}
# The first character and keys that a JSON file must have. The first match wins.
_JSON_SIGNATURES = (
    (COCO, "{", "images annotations categories"),
    (COCO, "{", "images file_name"),
    (COCO, "{", "image_id category_id"),
    (LABELME, "{", "shapes imagePath"),
    (LABELME, "{", "shapes points label"),
    (LABEL_STUDIO, "[{", "data annotations"),
    (LABEL_STUDIO, "[{", "data completions"),
    (LABEL_STUDIO, "[", "data predictions"),
    (LABEL_STUDIO, "[", "original_width"),
    (LABEL_STUDIO, "[", "rectanglelabels"),
    (CREATEML, "[", "coordinates label"),
    ("a COCO results list", "[", "image_id category_id score"),
    ("in VGG Image Annotator's format", "{", "shape_attributes"),
    ("in Supervisely's format", "{", "classTitle"),
    ("in Labelbox's format", "[{", "data_row"),
    ("in the BDD100K format", "[{", "box2d"),
    ("in VoTT's format", "{", "asset regions"),
    ("in Datumaro's format", "{", "items categories"),
)
_JSON_LINES_SIGNATURES = (
    (IMAGE_FOLDER, "{", "file_name objects"),
    ("a SageMaker Ground Truth manifest", "{", "source-ref"),
    ("in Vertex AI's format", "{", "imageGcsUri"),
    ("in Labelbox's format", "{", "data_row"),
    ("in Ultralytics' NDJSON format", "{", "type class_names"),
)
_NUMBER = r"-?\d[\d.e+-]*"
_TEXT_PATTERNS = {
    ".xml": (
        (VOC, r"<annotation[\s/>]"),
        (CVAT, r"<annotations[\s/>]"),
        ("in dlib's imglab format", r"<dataset>[\s\S]*<images>"),
    ),
    ".yaml": ((YOLO, r"""(?:^|[{,]) *["']?(names|nc)["']? *:"""),),
    ".data": ((DARKNET, r"^\s*names\s*="),),
    ".csv": (
        ("in VGG Image Annotator's format", "region_shape_attributes"),
        ("a Label Studio CSV export", '""original_width""'),
        ("in Vertex AI's format", "^[A-Za-z]*,?gs://"),
    ),
    ".txt": (
        ("in the DOTA format", rf"^({_NUMBER} +){{8}}[^\W\d]\S*( +\d)?\s*$"),
        ("in the KITTI format", rf"^[A-Za-z_]+( +{_NUMBER}){{14,15}}\s*$"),
        ("in the MOT format", rf"^\d+,-?\d+(,{_NUMBER}){{7,8}}\s*$"),
        ("in the YOLO Keras format", r"^\S+\.\w+( \d+(,\d+){4})+\s*$"),
        (YOLO_FILES, r"^[ \t]*\d+(\.0*)?([ \t,]+-?[\d.][\d.e+-]*){4}"),
    ),
}
_SUFFIX_ALIASES = {".yml": ".yaml", ".tsv": ".csv", ".ndjson": ".jsonl"}


def get_suffix(path: str | Path) -> str:
    suffix = os.path.splitext(path)[1].lower()
    return _SUFFIX_ALIASES.get(suffix, suffix)


def detect_format(path: Path) -> str | None:
    """One of the constants above, a key of `unsupported.REMEDY_BY_FORMAT`, or None."""
    suffix = get_suffix(path)
    if suffix not in (".json", ".jsonl", *_TEXT_PATTERNS):
        return _FORMAT_BY_SUFFIX.get(suffix)
    text = _read_sample(path)
    if suffix in (".json", ".jsonl"):
        keys = set(re.findall(r'"([\w-]+)"\s*:', text))
        first = text.lstrip()[:1] or " "
        signatures = _JSON_SIGNATURES if suffix == ".json" else _JSON_LINES_SIGNATURES
        for name, first_characters, required_keys in signatures:
            if first in first_characters and keys.issuperset(required_keys.split()):
                return name
        return None
    if suffix == ".csv" and detect_table_layout(text):
        return CSV
    patterns = _TEXT_PATTERNS[suffix]
    return next((name for name, pattern in patterns if re.search(pattern, text, re.M)), None)


def _read_sample(path: Path) -> str:
    """The ASCII characters at both ends of the file. The reader reports any error."""
    try:
        with path.open("rb") as file:
            sample = file.read(_SAMPLE_BYTES)
            if len(sample) == _SAMPLE_BYTES:
                file.seek(max(_SAMPLE_BYTES, path.stat().st_size - _SAMPLE_BYTES))
                sample += file.read(_SAMPLE_BYTES)
    except OSError:
        return ""
    return sample.replace(b"\0", b"").decode("ascii", "ignore")
