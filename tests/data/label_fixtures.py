"""Writes one small dataset in each label format, and reads it back."""

import csv
import io
import json
from xml.sax.saxutils import escape, quoteattr

from selftrain_det.data.labeled import load_labeled, raise_on_fatal_issues
from support import save_image

WIDTH, HEIGHT = 64, 48
EXPECTED_BOXES = {"a": [("cat", 8, 6, 24, 30), ("dog", 32, 12, 48, 24)], "b": []}


def load_boxes(spec, **options):
    data, issues = load_labeled(spec, **options)
    raise_on_fatal_issues(issues)
    return get_boxes_by_image(data)


def load_issue_kinds(spec):
    return [issue.kind for issue in load_labeled(spec)[1]]


def get_boxes_by_image(data):
    return {
        data.get_path(image).stem: [
            (data.classes[label], *box.round(3).tolist())
            for label, box in zip(
                data.labels[data.get_rows(image)], data.boxes[data.get_rows(image)], strict=True
            )
        ]
        for image in range(len(data))
    }


def write_images(directory, stems=EXPECTED_BOXES):
    """A stem always gets the same pixels, and different stems get different ones."""
    for stem in stems:
        save_image(directory / f"{stem}.jpg", list(stem.encode()))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def to_xywh(left, top, right, bottom):
    return [left, top, right - left, bottom - top]


def list_classes(boxes_by_image):
    return sorted({box[0] for boxes in boxes_by_image.values() for box in boxes})


def write_coco(directory, boxes_by_image):
    classes = list_classes(boxes_by_image)
    document = {
        "images": [
            {"id": stem, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for stem in boxes_by_image
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
        "annotations": [
            {"image_id": stem, "category_id": classes.index(name), "bbox": to_xywh(*corners)}
            for stem, boxes in boxes_by_image.items()
            for name, *corners in boxes
        ],
    }
    return write_file(directory / "_annotations.coco.json", document)


def write_voc(directory, boxes_by_image):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
        "<ymax>{}</ymax></bndbox></object>\n"
    )
    for stem, boxes in boxes_by_image.items():
        objects = "".join(template.format(escape(name), *corners) for name, *corners in boxes)
        write_file(directory / f"{stem}.xml", f"<annotation>\n{objects}</annotation>\n")
    return directory


def write_yolo_labels(directory, boxes_by_image):
    classes = list_classes(boxes_by_image)
    for stem, boxes in boxes_by_image.items():
        rows = [
            f"{classes.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
            f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
            for name, x1, y1, x2, y2 in boxes
        ]
        write_file(directory / f"{stem}.txt", "".join(rows))
    return write_file(directory / "classes.txt", "\n".join(classes) + "\n")


def write_cvat(directory, boxes_by_image):
    template = '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'
    images = "".join(
        f'<image name="{stem}.jpg" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(template.format(quoteattr(name), *corners) for name, *corners in boxes)
        + "</image>\n"
        for stem, boxes in boxes_by_image.items()
    )
    return write_file(directory / "annotations.xml", f"<annotations>\n{images}</annotations>\n")


def write_labelme(directory, boxes_by_image):
    for stem, boxes in boxes_by_image.items():
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [corners[2:], corners[:2]]}
            for name, *corners in boxes
        ]
        write_file(directory / f"{stem}.json", {"shapes": shapes, "imagePath": f"{stem}.jpg"})
    return directory


def write_label_studio(directory, boxes_by_image):
    def to_result(name, *corners):
        x, y, width, height = to_xywh(*corners)
        value = {"x": x * 100 / WIDTH, "y": y * 100 / HEIGHT, "rectanglelabels": [name]}
        value |= {"width": width * 100 / WIDTH, "height": height * 100 / HEIGHT}
        return {"original_width": WIDTH, "original_height": HEIGHT, "value": value}

    tasks = [
        {
            "data": {"image": f"/data/upload/3/0f3a9c1e-{stem}.jpg"},
            "annotations": [{"result": [to_result(*box) for box in boxes]}],
        }
        for stem, boxes in boxes_by_image.items()
    ]
    return write_file(directory / "export.json", tasks)


def write_createml(directory, boxes_by_image):
    def to_item(name, x1, y1, x2, y2):
        box = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}
        return {"label": name, "coordinates": box}

    entries = [
        {"image": f"{stem}.jpg", "annotations": [to_item(*box) for box in boxes]}
        for stem, boxes in boxes_by_image.items()
    ]
    return write_file(directory / "_annotations.createml.json", entries)


def write_csv(directory, boxes_by_image):
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["filename", "class", "xmin", "ymin", "xmax", "ymax"])
    for stem, boxes in boxes_by_image.items():
        writer.writerows([f"{stem}.jpg", *box] for box in boxes or [[""] * 5])
    return write_file(directory / "_annotations.csv", text.getvalue())


def write_image_folder(directory, boxes_by_image):
    rows = [
        {
            "file_name": f"{stem}.jpg",
            "objects": {
                "bbox": [to_xywh(*box[1:]) for box in boxes],
                "category": [box[0] for box in boxes],
            },
        }
        for stem, boxes in boxes_by_image.items()
    ]
    return write_file(directory / "metadata.jsonl", "".join(f"{json.dumps(r)}\n" for r in rows))


WRITERS = (
    write_coco,
    write_voc,
    write_yolo_labels,
    write_cvat,
    write_labelme,
    write_label_studio,
    write_createml,
    write_csv,
    write_image_folder,
)
