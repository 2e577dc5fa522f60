"""The Python interface. Each function imports what it needs, so that the package loads at once."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selftrain_det.utils.errors import RESUME_HINT, UserError, is_out_of_memory

if TYPE_CHECKING:
    from detectron2.config import CfgNode

    from selftrain_det.checkpoint.model_file import SavedModel
    from selftrain_det.config import Config, Overrides
    from selftrain_det.data.validation import ValidatedData
    from selftrain_det.engine.predictor import Predictor
    from selftrain_det.selftraining.store import LabelStore
    from selftrain_det.structures.results import EvaluationResults, TrainingResults

__all__ = [
    "augment", "check", "demo", "evaluate", "export", "export_labels", "fit", "import_labels",
    "label", "load", "load_config", "predict", "pretrain", "show_labels", "study", "train",
]  # fmt: skip

type PathLike = str | Path
type Paths = PathLike | Sequence[PathLike]


@contextmanager
def _api_call() -> Iterator[None]:
    """Log to the console, apply our global settings, and explain failures of the environment."""
    from selftrain_det.utils.global_settings import apply_global_settings
    from selftrain_det.utils.logger import log_to_console

    try:
        with log_to_console(), apply_global_settings():
            yield
    except ImportError as error:
        if not any(name in str(error) for name in ("detectron2", "fvcore", "torch")):
            raise
        raise UserError(
            f"Detectron2 cannot be imported ({error}). It is not on PyPI: install it with "
            "`conda install -c conda-forge detectron2`, or run `make env` in a checkout."
        ) from error
    except Exception as error:
        if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker"):
            raise UserError(
                f"A loader process was killed ({str(error).partition('. ')[0].strip()}). If memory "
                "or /dev/shm ran out, lower DATALOADER.NUM_WORKERS or set SOLVER.STATIC_SHAPES "
                f"False. {RESUME_HINT}"
            ) from error
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory ({str(error).partition(chr(10))[0]:.200}). Free memory or lower "
            f"SOLVER.MICRO_BATCH. {RESUME_HINT} A smaller INPUT.SIZE or INPUT.MAX_SIZE_TEST also "
            "helps, with another output directory."
        ) from error


def _list_paths(paths: Paths | None) -> list[PathLike]:
    return [paths] if isinstance(paths, str | Path) else list(paths or ())


def _read_config(config: PathLike | CfgNode, overrides: Overrides) -> Config:
    from selftrain_det.config import read_config

    return read_config(config, overrides)


def _read_model(run: PathLike, overrides: Overrides = ()) -> SavedModel:
    from selftrain_det.checkpoint.model_file import SavedModel
    from selftrain_det.config import with_overrides

    model = SavedModel.read(run)
    model.cfg = with_overrides(model.cfg, overrides)
    return model


@_api_call()
def load_config(source: PathLike, overrides: Overrides = ()) -> CfgNode:
    """The config of a finished run, ready for `DefaultPredictor`; or that of a config file."""
    import selftrain_det.modeling  # noqa: F401  Fills the registries.
    from selftrain_det.config.loading import reset_unused_keys
    from selftrain_det.engine.runtime import select_device

    is_run = Path(source).is_dir() or Path(source).suffix in (".pth", ".pkl", ".pt")
    cfg = _read_model(source, overrides).cfg if is_run else _read_config(source, overrides)
    cfg.MODEL.DEVICE = select_device(cfg.MODEL.DEVICE).type
    return reset_unused_keys(cfg)


@_api_call()
def load(run: PathLike, overrides: Overrides = ()) -> Predictor:
    """A detector to call on a file, a PIL image, an array, a tensor or a list of them."""
    from selftrain_det.engine.predictor import Predictor

    return Predictor(_read_model(run, overrides))


@_api_call()
def train(
    config: PathLike | CfgNode, overrides: Overrides = (), *, eval_only: bool = False
) -> TrainingResults | EvaluationResults:
    """Run or resume what a config describes. Returns the content of results.json."""
    from selftrain_det.workflows import train as workflow

    cfg = _read_config(config, overrides)
    return workflow.evaluate_only(cfg) if eval_only else workflow.train(cfg)


@_api_call()
def fit(
    labeled: Paths,
    unlabeled: Paths | None = None,
    output: PathLike = "output/fit",
    *,
    val: Paths | None = None,
    budget: str | float | None = None,
    teacher: PathLike = "auto",
    init_from: PathLike | None = None,
    images: PathLike | None = None,
    overrides: Overrides = (),
) -> TrainingResults:
    """Self-train with settings derived from the data, and compare the student with a control.

    `budget` is a time such as "30m", or seconds. `teacher` is "auto", a Hugging Face detector, a
    timm backbone or a run. `init_from` is an earlier run to continue from. Without `unlabeled`,
    only the labels are used. Returns the content of results.json.
    """
    start_time = time.monotonic()
    from selftrain_det.workflows import fit as workflow

    paths: dict[str, object] = {
        "DATASETS.TRAIN": _list_paths(labeled),
        "DATASETS.UNLABELED": _list_paths(unlabeled),
        "DATASETS.TEST": _list_paths(val),
        "DATASETS.IMAGES": images,
        "OUTPUT_DIR": output,
    }
    return workflow.fit(paths, overrides, str(teacher), str(init_from or ""), budget, start_time)


@_api_call()
def demo(output: PathLike = "output/demo", overrides: Overrides = ()) -> TrainingResults:
    """Run the whole pipeline on generated data."""
    from selftrain_det.workflows.demo import run_demo

    return run_demo(Path(output), overrides)


@_api_call()
def pretrain(config: PathLike | CfgNode, overrides: Overrides = ()) -> dict[str, float]:
    """Pre-train a backbone into backbone.safetensors. Returns the content of results.json."""
    from selftrain_det.workflows import pretrain as workflow

    return workflow.pretrain(_read_config(config, overrides))


@_api_call()
def study(
    config: PathLike | CfgNode,
    overrides: Overrides = (),
    *,
    shard: str = "0/1",
    dry_run: bool = False,
) -> list[dict[str, Any]]:
    """Run a grid of pipelines. Returns a row of results.csv for each finished one."""
    from selftrain_det.utils.shard import Shard
    from selftrain_det.workflows import study as workflow

    return workflow.study(_read_config(config, overrides), Shard.parse(shard), dry_run=dry_run)


@_api_call()
def check(
    labeled: Paths, *, unlabeled: Paths = (), val: Paths = (), images: PathLike | None = None
) -> ValidatedData:
    """The data as training would use it, and its problems."""
    from selftrain_det.data.pools import scan_images
    from selftrain_det.data.validation import validate_data

    directory = Path(images) if images else None
    data = validate_data(_list_paths(labeled), _list_paths(val), images=directory, with_masks=True)
    if unlabeled:
        data.add_unlabeled_images(scan_images(_list_paths(unlabeled)))
    return data


@_api_call()
def augment(
    labeled: PathLike,
    output: PathLike,
    *,
    levels: Sequence[str] = (),
    count: int = 12,
    config: PathLike | CfgNode = "base/paper",
    overrides: Overrides = (),
) -> None:
    """Write an HTML contact sheet of `count` images for each augmentation level."""
    from selftrain_det.workflows.augment import draw_contact_sheet

    draw_contact_sheet(_read_config(config, overrides), labeled, Path(output), levels, count)


@_api_call()
def label(
    model: PathLike,
    images: Paths,
    output: PathLike,
    *,
    shard: str = "0/1",
    threshold: float | None = None,
    flips: str = "none",
    overrides: Overrides = (),
) -> LabelStore:
    """Label every readable image that the store at `output` lacks."""
    from selftrain_det.utils.shard import Shard
    from selftrain_det.workflows import label as workflow

    teacher, sources = _read_model(model, overrides), _list_paths(images)
    return workflow.label(teacher, sources, Path(output), threshold, flips, Shard.parse(shard))


@_api_call()
def show_labels(
    store: PathLike, output: PathLike | None = None, *, threshold: float | None = None
) -> str:
    """Write an HTML page about a label store, by default into it. Returns a summary."""
    from selftrain_det.workflows import labels

    return labels.show_labels(Path(store), threshold, Path(output) if output else None)


@_api_call()
def export_labels(
    store: PathLike,
    output: PathLike,
    *,
    format: str = "coco",
    threshold: float | None = None,
    images: PathLike | None = None,
) -> None:
    """Write a store's or a run's boxes from `threshold` up, by default the model's, for review.

    `format` is "coco", "yolo" or "label-studio". `output` is a directory or a .zip file with the
    images, or a COCO .json file. `images` is the directory of the store's images, if it was moved.
    """
    from selftrain_det.workflows import labels

    labels.export_labels(
        Path(store), format, Path(output), threshold, Path(images) if images else None
    )


@_api_call()
def import_labels(
    results: PathLike,
    images: Paths,
    output: PathLike,
    *,
    classes: PathLike | None = None,
    index: PathLike | None = None,
) -> None:
    """Write another model's detections in `images` into a label store."""
    from selftrain_det.workflows import labels

    labels.import_labels(Path(results), _list_paths(images), Path(output), classes, index)


@_api_call()
def evaluate(
    truth: Paths,
    output: PathLike,
    *,
    model: PathLike | None = None,
    predictions: PathLike | None = None,
    baseline: PathLike | None = None,
    images: PathLike | None = None,
    overrides: Overrides = (),
) -> EvaluationResults:
    """Evaluate a model or a file of detections. Returns the content of results.json.

    `baseline` is another model, or a .json file of detections, to compare with.
    """
    from selftrain_det.workflows import evaluate as workflow

    if (model is None) == (predictions is None):
        raise UserError("Give either a model or predictions to evaluate.")
    sources: dict[str, workflow.Source] = {}
    if predictions is not None:
        sources["model"] = Path(predictions)
    elif model is not None:
        sources["model"] = _read_model(model, overrides)
    if baseline is not None:
        is_json = Path(baseline).suffix.lower() == ".json"
        sources["baseline"] = Path(baseline) if is_json else _read_model(baseline, overrides)
    has_model = not all(isinstance(source, Path) for source in sources.values())
    directory = Path(images) if images else None
    with_masks = any(map(workflow.has_masks, sources.values()))
    dataset = workflow.load_ground_truth(
        _list_paths(truth), directory, open_images=has_model, with_masks=with_masks
    )
    return workflow.evaluate(dataset, sources, Path(output))


@_api_call()
def predict(
    model: PathLike,
    images: Paths,
    output: PathLike,
    *,
    threshold: float | None = None,
    overrides: Overrides = (),
) -> None:
    """Write and draw the boxes from `threshold` up; by default, from the model's own."""
    from selftrain_det.workflows import predict as workflow

    workflow.predict(_read_model(model, overrides), _list_paths(images), Path(output), threshold)


@_api_call()
def export(model: PathLike, output: PathLike, *, size: Sequence[int] | None = None) -> None:
    """Write an ONNX model from an RGB image of any size, or of a fixed (width, height)."""
    from selftrain_det.deploy.onnx_model import export_onnx

    export_onnx(_read_model(model), Path(output), size)
