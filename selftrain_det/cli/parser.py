"""The commands and their options. An option's destination is an argument of the API function."""

import logging
import re
from argparse import Action, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any, Self

from selftrain_det import __version__, api
from selftrain_det.cli import commands

_DATA = "a dataset's label file or directory, or a Detectron2 dataset name"
_IMAGES = (
    "a directory, video, tar, Parquet or COCO file, or a list of paths; repeat the option for more"
)
_RUN = "a run directory, or a model file with its config.yaml beside it"
_DETECTIONS = "COCO results, or a COCO file with scores"


class _StoreOnce(Action):
    """argparse's default would silently keep only the last of several inputs."""

    def __call__(self, parser: ArgumentParser, options: Any, value: Any, name: Any = None) -> None:
        if getattr(options, self.dest) not in (self.default, value):
            parser.error(f"{name} takes one value, but it is given twice")
        setattr(options, self.dest, value)


class _Command(ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Overrides may come before, between or after the options."""
        options, rest = super().parse_known_args(args, namespace)
        if hasattr(options, "overrides") and not any(word.startswith("--") for word in rest):
            options.overrides, rest = [*options.overrides, *rest], []
        return options, rest

    def add_option(self, name: str, metavar: str, text: str, **settings: Any) -> Self:
        """The option is required unless it has a default. DATA may be repeated."""
        settings["required"] = "default" not in settings
        settings.setdefault("action", "append" if metavar == "DATA" else _StoreOnce)
        self.add_argument(name, metavar=metavar, help=text, **settings)
        return self

    def add_flag(self, name: str, text: str) -> None:
        self.add_argument(name, action="store_true", help=text)

    def add_overrides(self) -> Self:
        self.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")
        return self

    def add_config(self) -> Self:
        self.add_option("--config-file", "F", "a file, or a shipped config's name", dest="config")
        return self.add_process_count().add_overrides()

    def add_process_count(self) -> Self:
        return self.add_option("--num-gpus", "N", "processes on this machine", type=int, default=1)

    def add_image_directory(self) -> Self:
        return self.add_option("--images", "DIR", "the labeled images' directory", default=None)

    def add_shard(self) -> Self:
        return self.add_option("--shard", "I/N", "run shard I of N, from 0", default="0/1")

    def add_threshold(self, text: str = "the minimum score; by default, the model's") -> Self:
        return self.add_option("--threshold", "T", text, type=_parse_score, default=None)


def _parse_score(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError("a score is between 0 and 1")
    return float(text)


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[x,](\d+))?", text.lower())):
        raise ArgumentTypeError("a size is a width and a height, such as 1920x1080")
    return int(match[1]), int(match[2] or match[1])


def _add_command(group: Any, name: str, function: Callable[..., object], summary: str) -> _Command:
    command: _Command = group.add_parser(name, help=summary, description=summary)
    for flag, level, text in (
        ("--quiet", logging.WARNING, "print only warnings and errors"),
        ("--debug", logging.DEBUG, "print debug messages, and tracebacks"),
    ):
        command.add_argument(flag, action="store_const", const=level, dest="log_level", help=text)
    text = "import this module or .py file first, for its detectors, filters or keys"
    command.add_option("--import", "MODULE", text, action="append", dest="modules", default=[])
    command.set_defaults(function=function, log_level=logging.INFO)
    return command


def build_parser() -> ArgumentParser:
    parser = _Command("selftrain-det", description="Turn unlabeled images into a better detector.")
    parser.add_argument("--version", action="version", version=__version__)
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_training_commands(group)
    _add_data_commands(group)
    _add_label_commands(group)
    _add_model_commands(group)
    return parser


def _add_training_commands(group: Any) -> None:
    demo = _add_command(group, "demo", api.demo, "run the whole pipeline on generated data")
    demo.add_option("--output", "DIR", "the run directory", default="output/demo").add_overrides()

    fit = _add_command(group, "fit", api.fit, "self-train with settings derived from your data")
    fit.add_option("--labeled", "DATA", _DATA)
    fit.add_option("--unlabeled", "DIR", _IMAGES, action="append", default=None)
    fit.add_option("--val", "DATA", "validation data; else images are held out", default=None)
    fit.add_option("--output", "DIR", "the run directory")
    fit.add_option("--budget", "TIME", "the time for all stages: 90s, 30m or 2h", default=None)
    text = "a Hugging Face detector, a timm backbone or a run (default auto: cross-validate)"
    fit.add_option("--teacher", "NAME", text, default="auto")
    fit.add_option("--init-from", "RUN", "an earlier run to continue from", default=None)
    fit.add_image_directory().add_process_count().add_overrides()

    train = _add_command(group, "train", api.train, "run what a config describes")
    train.add_flag("--eval-only", "evaluate MODEL.WEIGHTS, or the run's model, on DATASETS.TEST")
    pretrain = _add_command(group, "pretrain", api.pretrain, "pre-train a backbone")
    for command in (train, pretrain):
        command.add_config().add_flag("--resume", "no effect: the same command always resumes")

    study = _add_command(
        group, "study", api.study, "run a grid of pipelines, with tables and plots"
    )
    study.add_config().add_shard().add_flag("--dry-run", "list the runs and their cost")


def _add_data_commands(group: Any) -> None:
    check = _add_command(
        group, "check", commands.check, "count and validate data, as training does"
    )
    check.add_argument("labeled", nargs="+", metavar="DATA", help=_DATA)
    check.add_option("--unlabeled", "DIR", _IMAGES, action="append", default=[])
    check.add_option("--val", "DATA", "validation data", default=[]).add_image_directory()
    check.add_flag("--json", "print the result as JSON")

    sheet = _add_command(group, "augment", commands.augment, "draw the augmentation levels")
    sheet.add_argument("labeled", metavar="DATA", help=_DATA)
    sheet.add_option("--output", "HTML", "the page to write", default="contact_sheet.html")
    sheet.add_option("--level", "S", "S1 to S4, or all", action="append", dest="levels", default=[])
    sheet.add_option("--count", "N", "images for each level", type=int, default=12)
    sheet.add_option("--config-file", "F", "sets the sizes", dest="config", default="base/paper")
    sheet.add_image_directory().add_overrides()


def _add_label_commands(group: Any) -> None:
    label = _add_command(group, "label", api.label, "label images into a store")
    label.add_option("--model", "RUN", _RUN).add_option("--images", "DIR", _IMAGES, action="append")
    label.add_option("--output", "STORE", "the store's directory").add_shard()
    label.add_threshold("keep scores down to this, if it is below 0.05")
    flips = ("none", "horizontal", "vertical", "any")
    label.add_argument("--flips", choices=flips, default="none", help="test-time augmentation")
    label.add_process_count().add_overrides()

    labels = group.add_parser("labels", help="show, export or import a label store")
    actions = labels.add_subparsers(required=True, metavar="ACTION")
    show = _add_command(actions, "show", commands.show_labels, "summarize a store, with images")
    show.add_option("--output", "HTML", "the page; STORE/report.html by default", default=None)
    export = _add_command(actions, "export", api.export_labels, "write boxes and images for review")
    export.add_argument("--format", choices=("coco", "yolo", "label-studio"), required=True)
    export.add_option("--output", "PATH", "a new directory, .zip file, or COCO .json file")
    export.add_option("--images", "DIR", "the images' directory, if it was moved", default=None)
    for command in (show, export):
        command.add_threshold().add_argument("store", metavar="STORE", help="a store or a run")
    load = _add_command(actions, "import", api.import_labels, "store another model's detections")
    load.add_argument("results", metavar="JSON", help=_DETECTIONS)
    load.add_option("--images", "DIR", _IMAGES, action="append")
    load.add_option("--output", "STORE", "the store's directory")
    load.add_option("--classes", "LABELS", "a dataset with the results' category ids", default=None)
    load.add_option("--index", "JSON", "the COCO file with the results' image ids", default=None)


def _add_model_commands(group: Any) -> None:
    evaluate = _add_command(group, "evaluate", api.evaluate, "COCO metrics and a report")
    evaluate.add_option("--truth", "DATA", _DATA)
    evaluate.add_option("--output", "DIR", "the report's directory")
    evaluate.add_option("--model", "RUN", _RUN, default=None)
    evaluate.add_option("--predictions", "JSON", _DETECTIONS, default=None)
    evaluate.add_option(
        "--baseline", "RUN|JSON", "a model or detections to compare with", default=None
    )
    evaluate.add_image_directory().add_process_count().add_overrides()

    predict = _add_command(group, "predict", api.predict, "write boxes and drawings for new images")
    predict.add_option("--model", "RUN", _RUN).add_option("--output", "DIR", "a new directory")
    predict.add_option(
        "--images", "PATH", "images, videos, directories or lists", nargs="+", action="extend"
    )
    predict.add_threshold().add_overrides()

    export = _add_command(group, "export", api.export, "write a detector as ONNX")
    export.add_option("--model", "RUN", _RUN).add_option("--output", "FILE", "the .onnx file")
    text = "a fixed input size such as 1920x1080, which TensorRT needs"
    export.add_option("--size", "WxH", text, type=_parse_size, default=None)
