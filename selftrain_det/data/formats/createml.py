"""Apple's CreateML JSON: boxes as center and size in pixels."""

from typing import Any

from selftrain_det.data.formats.builder import DatasetBuilder
from selftrain_det.data.formats.geometry import convert_center_box, parse_number
from selftrain_det.data.formats.source import ENTRY_ERRORS, LabelSource, build_malformed_entry_error
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.parsers import parse_json


def read_createml(source: LabelSource) -> DetectionDataset:
    builder = DatasetBuilder(source)
    entry: Any = None
    try:
        for entry in parse_json(source.path):
            record = builder.add_image(entry.get("imagefilename") or entry["image"])
            for item in entry["annotation" if "annotation" in entry else "annotations"]:
                values = (item["coordinates"][key] for key in ("x", "y", "width", "height"))
                corners = convert_center_box(*map(parse_number, values))
                builder.add_box(record, item["label"], corners)
    except ENTRY_ERRORS as error:
        raise build_malformed_entry_error(source.path, entry, error) from None
    return builder.build()
