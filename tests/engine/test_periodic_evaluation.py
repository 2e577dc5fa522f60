import pytest

import selftrain_det
from support import assert_same_tensors, load_model_weights, read_metrics


def test_eval_period_logs_final_ap_and_does_not_change_training(
    teacher_directory, shapes_directory, tmp_path
):
    validation_file = shapes_directory / "val.json"
    overrides = {
        "MODEL.WEIGHTS": teacher_directory,
        "DATASETS.TEST": validation_file,
        "SOLVER": {"IMS_PER_BATCH": 2, "MAX_ITER": 40, "BASE_LR": 0.001},
    }
    for name, period in {"periodic": 20, "reference": 0}.items():
        run_overrides = {"TEST.EVAL_PERIOD": period, "OUTPUT_DIR": tmp_path / name}
        selftrain_det.train(teacher_directory / "config.yaml", overrides | run_overrides)
    records = [record for record in read_metrics(tmp_path / "periodic") if "bbox/AP" in record]
    assert [record["iteration"] for record in records] == [19, 39]
    expected = selftrain_det.evaluate(
        validation_file, tmp_path / "evaluation", model=tmp_path / "periodic"
    )
    assert expected["AP"] > 5
    for name in ("AP", "AP50", "AP75"):
        assert records[-1][f"bbox/{name}"] == pytest.approx(expected[name])
    assert records[0]["bbox/AP"] != records[-1]["bbox/AP"]
    assert not any("bbox/AP" in record for record in read_metrics(tmp_path / "reference"))
    assert_same_tensors(
        *(load_model_weights(tmp_path / name) for name in ("periodic", "reference"))
    )
