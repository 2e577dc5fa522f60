"""The commands that do more than call the API function with their arguments."""

from json import dumps
from typing import Any

from selftrain_det import api


def check(json: bool, **arguments: Any) -> None:
    from selftrain_det.data.labeled import raise_on_fatal_issues

    data = api.check(**arguments)
    print(dumps(data.as_json(), indent=1) if json else data.format_summary(limit=None))
    raise_on_fatal_issues(data.problems)


def augment(images: str | None, overrides: list[str], **arguments: Any) -> None:
    api.augment(**arguments, overrides=overrides + (["DATASETS.IMAGES", images] if images else []))


def show_labels(**arguments: Any) -> None:
    print(api.show_labels(**arguments))
