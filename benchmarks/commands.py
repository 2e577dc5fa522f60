"""Times each command from start to exit, on a small and a large input, with an empty cache.

python benchmarks/commands.py DATASETS
"""

import json
import sys
import tempfile
from pathlib import Path

from pool_size import measure_command

SMALL_COUNT = 8


def main(datasets: str) -> None:
    voc = Path(datasets).absolute() / "voc"
    with tempfile.TemporaryDirectory() as directory:
        root, rows = Path(directory), {}
        labels = json.loads((voc / "val.json").read_text())
        labels["images"] = labels["images"][:SMALL_COUNT]
        ids = {image["id"] for image in labels["images"]}
        labels["annotations"] = [x for x in labels["annotations"] if x["image_id"] in ids]
        for image in labels["images"]:
            image["file_name"] = str(voc / image["file_name"])
        (small := root / "small.json").write_text(json.dumps(labels))
        for size, data in (("small", small), ("large", voc / "val.json")):
            output, model = root / size, ("--model", root / size / "run")
            commands = {
                "check": (voc / "labeled.json", "--unlabeled", data),
                "fit": (
                    *("--labeled", voc / "labeled.json", "--val", data, "--output", model[1]),
                    *("SOLVER.MAX_ITER", 20, "MODEL.BACKBONE.INIT", "random"),
                ),
                "label": (*model, "--images", data, "--output", output / "store"),
                "predict": (*model, "--images", data, "--output", output / "predictions"),
                "evaluate": (*model, "--truth", data, "--output", output / "scores"),
                "pretrain": (
                    *("--config-file", "pretrain/simclr", "MODEL.BACKBONE.ARCH", "resnet18"),
                    *("DATASETS.TRAIN", data, "INPUT.SIZE", 64, "SOLVER.IMS_PER_BATCH", 32),
                    *("SOLVER.MAX_ITER", 10, "OUTPUT_DIR", output / "backbone"),
                ),
            }
            for name, arguments in commands.items():
                result = measure_command(output / f"{name}_cache", name, *map(str, arguments))
                rows.setdefault(name, []).append(result)
    print("| Command | Small | Large |\n|---|---|---|")
    print(*(f"| `{name}` | {' | '.join(cells)} |" for name, cells in rows.items()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
