"""CSV with a row for each box."""

import csv
import io
import re
from pathlib import Path

from selftrain_det.data.formats import csv_columns
from selftrain_det.data.formats.builder import DatasetBuilder, require_xywh_boxes, scale_to_pixels
from selftrain_det.data.formats.csv_columns import TableLayout
from selftrain_det.data.formats.geometry import (
    Corners,
    convert_center_box,
    enclose_points,
    parse_flag,
    parse_number,
)
from selftrain_det.data.formats.naming import TRAIN, parse_split
from selftrain_det.data.formats.source import LabelSource, build_malformed_entry_error
from selftrain_det.structures.dataset import DetectionDataset, ImageRecord
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.parsers import parse_text

_DEFAULT_CLASS = "object"
_EMPTY_CELLS = ("", "nan", "na", "n/a", "null", "none", "[]")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")

type _Row = dict[str, str]


def list_csv_splits(path: Path) -> list[str]:
    splits = {_get_split(row) for row in _read_rows(path)[1].values()}
    return sorted(splits) if len(splits) > 1 else []


def read_csv(source: LabelSource) -> DetectionDataset:
    layout, rows = _read_rows(source.path)
    _require_unambiguous_numbers(source.path, layout, rows)
    builder = DatasetBuilder(source)
    records: dict[tuple[str, ...], ImageRecord] = {}
    for line_number, row in rows.items():
        if source.split not in ("", _get_split(row)):
            continue
        try:
            key = row["image"], row.get("image_width", ""), row.get("image_height", "")
            if key not in records:
                records[key] = builder.add_image(*key)
            if any(row[role].lower() not in _EMPTY_CELLS for role in layout.box_columns):
                corners, ignored = _parse_box(row, layout), parse_flag(row.get("ignored"))
                builder.add_box(records[key], row.get("class", _DEFAULT_CLASS), corners, ignored)
        except (ValueError, OverflowError) as error:
            raise build_malformed_entry_error(source.path, f"line {line_number}", error) from None
    data = builder.build()
    if layout.box_columns in (csv_columns.BBOX, csv_columns.CORNER_AND_SIZE):
        # Normalized `x, y` may be a corner or the center, so the data check rejects those.
        require_xywh_boxes(data)
    elif len(data.boxes) and data.boxes.max() < 1.5:
        return scale_to_pixels(data)
    return data


def _get_split(row: _Row) -> str:
    return parse_split(row.get("split", "")) or TRAIN


def _read_rows(path: Path) -> tuple[TableLayout, dict[int, _Row]]:
    """The layout, and each row's cells by role, keyed by line number."""
    text = parse_text(path)
    if (layout := csv_columns.detect_table_layout(text[: 2**16])) is None:
        raise UserError(
            f"{path} has no header that names an image column and the box columns once each. "
            "Start it with a row such as `filename,class,xmin,ymin,xmax,ymax`."
        )
    unused = [cell for i, cell in enumerate(layout.header) if i not in layout.columns.values()]
    if "class" not in layout.columns and any(unused):
        raise UserError(
            f"{path} has no class column among {', '.join(unused)}. Rename or add one as `class`."
        )
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=layout.delimiter, skipinitialspace=True
    )
    header = [cell.strip() for cell in layout.header]
    column_count, rows = len(header) or len(layout.columns), {}
    class_aliases: dict[tuple[int, str], str] = {}
    try:
        for index, cells in enumerate(reader):
            cells = [cell.strip() for cell in cells]
            if index < layout.first_row or not any(cells) or cells == header:
                continue
            if any(cells[column_count:]):
                raise ValueError(f"it has {len(cells)} cells for {column_count} columns")
            cells += [""] * (column_count - len(cells))
            row = rows[reader.line_num] = {role: cells[i] for role, i in layout.columns.items()}
            for i in layout.other_class_columns:
                if class_aliases.setdefault((i, row["class"]), cells[i]) != cells[i]:
                    first = header[layout.columns["class"]]
                    raise ValueError(f"the class columns `{first}` and `{header[i]}` disagree")
    except (csv.Error, ValueError) as error:
        raise build_malformed_entry_error(path, f"line {reader.line_num}", error) from None
    return layout, rows


def _require_unambiguous_numbers(path: Path, layout: TableLayout, rows: dict[int, _Row]) -> None:
    """Spreadsheets that separate cells with semicolons can write 1234 as 1.234."""
    if layout.delimiter != ";":
        return
    dotted = [row[role] for row in rows.values() for role in layout.box_columns if "." in row[role]]
    if dotted and all(map(_DOTTED_THOUSANDS.fullmatch, dotted)):
        raise UserError(
            f"{path} has the coordinate {dotted[0]}, where the period may separate decimals or "
            "thousands. Save it with commas between cells and without thousands separators."
        )


def _parse_box(row: _Row, layout: TableLayout) -> Corners:
    if parse_number(row.get("rotation") or 0, "the rotation"):
        raise ValueError("the pivot of its rotation is unknown; give corners x1, y1, ..., x4, y4")
    if layout.box_columns == csv_columns.BBOX:
        values = [parse_number(text) for text in re.findall(r"[^][(),\s]+", row["bbox"])]
        if len(values) != 4:
            raise ValueError("bbox must be [x, y, width, height]")
    else:
        values = [parse_number(row[role], role) for role in layout.box_columns]
    if layout.box_columns == csv_columns.QUADRILATERAL:
        return enclose_points(zip(values[::2], values[1::2], strict=True))
    if layout.box_columns == csv_columns.CENTER_AND_SIZE:
        return convert_center_box(*values)
    left, top, third, fourth = values
    if layout.box_columns != csv_columns.CORNERS:
        return left, top, left + third, top + fourth
    if not layout.header and (third < left or fourth < top):
        raise ValueError("without a header, the columns must be path, x1, y1, x2, y2, class")
    return left, top, third, fourth
