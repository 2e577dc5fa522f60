"""Formats that are recognized but not read, with the way to convert each."""

from pathlib import Path

from selftrain_det.utils.errors import UserError

_DATUMARO = "Convert it to COCO JSON, for example with Datumaro's `datum convert`."
_EXPORT = "Export the dataset again as COCO JSON or YOLO."
_TABLE = "Write its boxes to a CSV with the columns filename, class, xmin, ymin, xmax, ymax."

REMEDY_BY_FORMAT = {
    "an archive": "Extract it, and give the extracted directory.",
    "a spreadsheet": "Save it as CSV in UTF-8.",
    "a Parquet or Arrow table": f"Save its images as files. {_TABLE}",
    "a MATLAB file": _TABLE,
    "a COCO results list": "Give it as --predictions, or to `labels import`.",
    "a Label Studio CSV export": "Export the project as JSON.",
    "a SageMaker Ground Truth manifest": _TABLE,
    "in Vertex AI's format": _TABLE,
    "in VGG Image Annotator's format": "Export the annotations from it as COCO JSON.",
    "in Supervisely's format": _EXPORT,
    "in Labelbox's format": _TABLE,
    "in Ultralytics' NDJSON format": _EXPORT,
    "in the BDD100K format": "Convert it to COCO JSON with `bdd100k.label.to_coco`.",
    "in dlib's imglab format": _TABLE,
    "in the YOLO Keras format": _EXPORT,
    "in the DOTA format": f"{_EXPORT} Datumaro's `datum convert` also reads it.",
    "in the TFRecord format": _DATUMARO,
    "in VoTT's format": _DATUMARO,
    "in Datumaro's format": _DATUMARO,
    "in the KITTI format": _DATUMARO,
    "in the MOT format": _DATUMARO,
}
SUPPORTED_FORMATS = (
    "COCO JSON, YOLO, Darknet, Pascal VOC, CVAT XML, LabelMe, Label Studio JSON, CreateML, CSV "
    "and metadata.jsonl"
)


def build_unsupported_error(path: Path, description: str | None) -> UserError:
    """`description` is a key of REMEDY_BY_FORMAT, or None for an unrecognized format."""
    if description is None:
        return UserError(
            f"Found no labels of a known format in {path}. The formats are {SUPPORTED_FORMATS}. "
            "Convert the labels to one of them, or fix the path."
        )
    return UserError(
        f"{path} is {description}, which is not read as labels. {REMEDY_BY_FORMAT[description]}"
    )
