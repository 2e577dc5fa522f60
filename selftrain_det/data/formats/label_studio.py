"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image size."""

from typing import Any

from selftrain_det.data.file_names import is_image_name
from selftrain_det.data.formats.builder import DatasetBuilder, scale_to_pixels
from selftrain_det.data.formats.geometry import (
    Corners,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    parse_number,
)
from selftrain_det.data.formats.source import ENTRY_ERRORS, LabelSource, build_malformed_entry_error
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.parsers import parse_json

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices")

type _Region = dict[str, Any]


def read_label_studio(source: LabelSource) -> DetectionDataset:
    document = parse_json(source.path)
    builder = DatasetBuilder(source)
    unannotated, repeated = [], []
    task: Any = None
    try:
        for task in document if isinstance(document, list) else [document]:
            name = _get_image_name(task.get("data", task))
            annotations = _list_annotations(task)
            if not annotations:
                unannotated.append(name)
                continue
            if len(annotations) > 1 and not annotations[-1].get("ground_truth"):
                repeated.append(name)
            _add_regions(builder, name, _merge_results(annotations[-1]["result"]))
    except ENTRY_ERRORS as error:
        entry = f"task {task['id']}" if isinstance(task, dict) and "id" in task else task
        raise build_malformed_entry_error(source.path, entry, error) from None
    if not builder.records:
        raise UserError(
            f"No task of {source.path} has an annotation; predictions are not read. "
            "Submit the annotations in Label Studio, and export again."
        )
    if unannotated:
        source.report_issue("unannotated task", f"skipped {format_truncated_list(unannotated)}")
    if repeated:
        message = f"using the latest annotation of {format_truncated_list(repeated)}"
        source.report_issue("several annotations", message)
    return scale_to_pixels(builder.build())


def _get_image_name(fields: dict[str, Any]) -> str:
    if isinstance(fields.get("image"), str):
        return fields["image"]
    texts = [value.strip() for value in fields.values() if isinstance(value, str)]
    names = {text for text in texts if any(map(is_image_name, text.lstrip("./").split("?")))}
    if len(names) != 1:
        raise ValueError(f"its data must name one image, and it names {len(names)}")
    return names.pop()


def _list_annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    """The submitted annotations, with the ground truth or else the latest one last."""
    if "data" not in task:  # JSON-MIN has one row per annotation, with a list for each control.
        lists = (value for value in task.values() if isinstance(value, list))
        results = [{"value": item} for items in lists for item in items if isinstance(item, dict)]
        return [{"result": results}] if results or task.get("annotation_id") else []
    annotations = task.get("annotations") or task.get("completions") or []
    return sorted(
        (item for item in annotations if not item.get("was_cancelled")),
        key=lambda item: (bool(item.get("ground_truth")), str(item.get("updated_at") or "")),
    )


def _merge_results(results: list[dict[str, Any]]) -> list[_Region]:
    """One dictionary per region. A shape and its labels can be two results with one id."""
    regions: dict[object, _Region] = {}
    for index, result in enumerate(results):
        if "value" in result:  # Relations have none.
            value = result["value"]
            key = (str(result.get("id") or index), value.get("x"), value.get("y"))
            regions.setdefault(key, {}).update(result | value)
    return list(regions.values())


def _add_regions(builder: DatasetBuilder, name: str, regions: list[_Region]) -> None:
    sized: _Region = next((region for region in regions if region.get("original_width")), {})
    record = builder.add_image(name, sized.get("original_width"), sized.get("original_height"))
    for region in regions:
        if "rle" in region or "sequence" in region or region.get("item_index"):
            raise UserError(
                f"{builder.source.path} has brush masks, video tracks or several images in the "
                f"task of {name}, which are not read. Label with rectangles or polygons, or "
                "convert the export to COCO JSON."
            )
        if "x" not in region and "points" not in region:
            continue  # A label of the whole image.
        if not {"height", "points", "radiusX"} & region.keys():
            builder.skipped_shapes["keypoint"] += 1
            continue
        class_names: Any = next((region[key] for key in _LABEL_KEYS if region.get(key)), [])
        class_names = [class_names] if isinstance(class_names, str) else class_names
        if len(class_names) != 1:
            raise ValueError(f"a region needs one label, and has {class_names}")
        corners = _parse_region(region, record.width, record.height)
        points = [[parse_number(x) / 100 for x in point] for point in region.get("points", ())]
        builder.add_box(record, class_names[0], corners, polygons=[points])


def _parse_region(region: _Region, image_width: int, image_height: int) -> Corners:
    """The region's box as fractions of the image."""
    rotation = parse_number(region.get("rotation") or 0, "rotation")
    if rotation and not (image_width and image_height):
        raise ValueError("a rotated region needs original_width and original_height")
    # Rotation preserves lengths in pixels, not in percentages.
    scale_x, scale_y = image_width or 1, image_height or 1

    def get_pair(x_key: str, y_key: str) -> tuple[float, float]:
        x, y = (parse_number(region[key], key) for key in (x_key, y_key))
        return x * scale_x, y * scale_y

    if "points" in region:
        left, top, right, bottom = enclose_points(region["points"])
        return left / 100, top / 100, right / 100, bottom / 100
    x, y = get_pair("x", "y")
    if "radiusX" in region:
        box = enclose_ellipse(x, y, *get_pair("radiusX", "radiusY"), rotation)
    else:
        width, height = get_pair("width", "height")
        box = enclose_rotated_box((x, y, x + width, y + height), rotation, pivot=(x, y))
    scale_x, scale_y = 100 * scale_x, 100 * scale_y
    return box[0] / scale_x, box[1] / scale_y, box[2] / scale_x, box[3] / scale_y
