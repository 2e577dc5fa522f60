import csv

import selftrain_det
from selftrain_det.report.study import build_charts, write_study


def test_shards_reuse_finished_runs(training_overrides, classification_directory, tmp_path, capsys):
    grid = {"INITS": ["random"], "AUGMENTS": ["S1", "S4"], "LENGTHS": [1, 1, 1, 1]}
    grid["METHODS"] = ["selftrain", "joint+selftrain"]
    training_overrides |= {
        "STUDY": grid,
        "JOINT": {"DATA": classification_directory, "SIZE": 32},
        "SOLVER.MAX_ITER": 2,
    }
    run_directory = tmp_path / "run"
    assert len(selftrain_det.study("study/augmentation", training_overrides, shard="1/2")) == 3
    selftrain_det.study("study/augmentation", training_overrides, dry_run=True)
    assert "3 of 6 runs to do: 24 training images" in capsys.readouterr().out
    modification_time = (
        (run_directory / "random_S4_1_seed0/selftrain/model_final.pth").stat().st_mtime_ns
    )
    assert len(selftrain_det.study("study/augmentation", training_overrides)) == 6
    assert (
        run_directory / "random_S4_1_seed0/selftrain/model_final.pth"
    ).stat().st_mtime_ns == modification_time
    assert (
        len(list(run_directory.rglob("labels/store.json"))),
        list(run_directory.rglob("teacher")),
    ) == (
        2,
        [],
    )
    assert (
        "loss_joint"
        in (run_directory / "random_S1_1_seed0/joint+selftrain/student/metrics.json").read_text()
    )
    assert len((run_directory / "results.csv").read_text().splitlines()) == 7


def test_report_averages_seeds_and_escapes_names(tmp_path):
    common_columns = {
        "init": "=SUM(A1)<b>",
        "augment": "S1",
        "label_fraction": 1,
        "method": "supervised",
    }
    rows = [
        common_columns | {"seed": s, "AP": ap, "AP50": 0, "AP75": 0}
        for s, ap in enumerate((1, 2, 3))
    ]
    (line,) = next(build_charts(rows)).series
    assert (line.ys, line.error_bars) == ([2], [1])
    write_study(tmp_path, rows, 3)
    first_row = next(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert first_row["init"] == "'=SUM(A1)<b>"
    assert "(A1)<b>" not in (tmp_path / "report.html").read_text()
