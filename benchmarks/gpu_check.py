"""Checks this machine's GPU within nine minutes: the CUDA tests, the demo and three speed rows.

python benchmarks/gpu_check.py [DATASETS]

DATASETS contains coco/ and imagenet/train/. Without it, images are generated.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
TIMEOUT_SECONDS = 525
CLASS_COUNT = 80


def generate_datasets(directory: Path) -> None:
    from selftrain_det.data.formats.coco import convert_to_coco
    from selftrain_det.data.synthetic import generate_shapes

    dataset = generate_shapes(directory / "coco/train2017", "shapes", 80, 0, image_size=640)
    labels = convert_to_coco(dataset)
    labels["categories"] = [{"id": n, "name": f"class {n}"} for n in range(1, CLASS_COUNT + 1)]
    (directory / "coco/annotations").mkdir()
    (directory / "coco/annotations/instances_train2017.json").write_text(json.dumps(labels))
    (directory / "imagenet/train").mkdir(parents=True)
    for path in map(dataset.get_path, range(len(dataset))):
        (directory / f"imagenet/train/{path.stem}.JPEG").hardlink_to(path)


def main() -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--allow-cpu", action="store_true", help="run without a GPU")
    options = parser.parse_args()
    import torch

    if not (torch.cuda.is_available() or options.allow_cpu):
        raise SystemExit("torch sees no GPU. Use an environment with CUDA: make gpu-check ENV=path")

    def start_command(*arguments: object) -> subprocess.Popen:
        # `timeout` signals the whole process group, which includes the measurements' processes.
        seconds = max(1, round(deadline - time.monotonic()))
        command = ["timeout", "-s", "KILL", seconds, sys.executable, *arguments]
        return subprocess.Popen(list(map(str, command)), cwd=REPOSITORY)

    with tempfile.TemporaryDirectory() as name:
        # These are not timed, so they share the GPU.
        processes = {
            "CUDA tests": start_command("-m", "pytest", "tests/engine/test_cuda.py", "--dist=load"),
            "demo": start_command(
                "-m", "selftrain_det", "demo", "--quiet", "--output", name + "/demo"
            ),
        }
        if not options.data:
            generate_datasets(Path(name))
        statuses = {title: process.wait() for title, process in processes.items()}
        data = options.data.absolute() if options.data else name
        cases = "train-retinanet", "label", "train-faster-rcnn"
        statuses["speed"] = start_command("benchmarks/speed.py", data, *cases, "--turns", 1).wait()
    for title, status in statuses.items():
        print(f"{title}: {'passed' if status == 0 else f'failed or timed out (status {status})'}")
    raise SystemExit(any(statuses.values()))


if __name__ == "__main__":
    main()
