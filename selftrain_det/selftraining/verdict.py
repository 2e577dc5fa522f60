"""Whether the unlabeled images helped, allowing for validation sampling and training noise."""

from collections.abc import Mapping

from selftrain_det.config import Config
from selftrain_det.evaluation.bootstrap import MIN_IMAGE_COUNT, compare_evaluations
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.training_noise import estimate_training_noise, widen_interval
from selftrain_det.structures.results import Verdict

_CANNOT_TELL = "Cannot tell whether the unlabeled images helped"


def estimate_student_noise(cfg: Config, labeled_count: int) -> float:
    """The training noise of the student, which includes that of a teacher that it starts from."""
    settings, model = cfg.SELFTRAIN, cfg.MODEL
    starts_from_teacher = settings.START == "teacher"
    steps = settings.MAX_ITER or cfg.SOLVER.MAX_ITER
    if starts_from_teacher and not settings.TEACHER:
        steps += cfg.SOLVER.MAX_ITER
    has_weights = bool(model.WEIGHTS or (starts_from_teacher and settings.TEACHER))
    is_pretrained = has_weights or model.BACKBONE.INIT != "random"
    return estimate_training_noise(steps * cfg.SOLVER.IMS_PER_BATCH, labeled_count, is_pretrained)


def decide_verdict(
    evaluations: Mapping[str, CocoEvaluation],
    training_noise: float,
    is_validation_independent: bool = True,
) -> Verdict | None:
    """Compare the best model that used the pool with the best that did not.

    Returns None for supervised training, and for a student without a control.
    """
    with_pool = [name for name in ("student", "student_ensemble") if name in evaluations]
    labels_only = [name for name in ("control", "teacher") if name in evaluations]
    if not labels_only or (with_pool and "control" not in evaluations):
        return None
    labels_only += [name for name in evaluations if name not in with_pool]
    # A control that overfits must not make the student look good.
    baseline = max(labels_only, key=lambda name: evaluations[name].ap)
    verdict = Verdict(
        outcome="cannot tell",
        sentence="",
        baseline=baseline,
        gain=None,
        interval=None,
        candidate=None,
        student_gain=None,
    )
    if not with_pool:
        return verdict | {"sentence": f"{_CANNOT_TELL}: no student was trained."}
    verdict["candidate"] = candidate = max(with_pool, key=lambda name: evaluations[name].ap)
    verdict["student_gain"] = evaluations["student"].ap - evaluations["control"].ap
    image_count = len(evaluations[baseline].ground_truth)
    comparison = compare_evaluations(evaluations[candidate], evaluations[baseline])
    verdict["gain"] = gain = comparison.gain
    difference = f"the {candidate} is {gain:+.1f} AP from the {baseline}, which had labels only"
    if comparison.interval is None or not is_validation_independent:
        reason = f"a comparison needs {MIN_IMAGE_COUNT} validation images that were not trained on"
        return verdict | {"sentence": f"{_CANNOT_TELL}: {difference}, but {reason}."}
    low, high = widen_interval(gain, comparison.interval, training_noise)
    verdict["interval"] = [low, high]
    verdict["outcome"] = "helped" if low > 0 else "hurt" if high < 0 else "cannot tell"
    opening = f"The unlabeled images {verdict['outcome']}" if low > 0 or high < 0 else _CANNOT_TELL
    spread = f"{low:+.1f} to {high:+.1f}, over {image_count} validation images and training noise"
    return verdict | {"sentence": f"{opening}: {difference} (95% interval {spread})."}
