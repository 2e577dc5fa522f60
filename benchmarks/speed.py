"""Times selftrain_det and its peer libraries alternately, on real images.

python benchmarks/speed.py DATASETS [CASE ...]

DATASETS contains coco/ and imagenet/train/. Each measurement runs in a new process.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_monitor import average_samples, sample_gpu_utilization

RESNET18 = {"arch": "resnet18", "size": 256}
EFFICIENTNET = {"arch": "tf_efficientnet_b0", "size": 512}
# The module in cases/, and its settings. `cli` cases are timed end to end, with startup.
CASES = {
    "train-retinanet": ("training", {"steps": 6}),
    "train-faster-rcnn": ("training", {"steps": 6, "config": "faster_rcnn_R50"}),
    "train-mask-rcnn": ("training", {"steps": 4, "config": "mask_rcnn_R50"}),
    "label": ("labeling", {"images": 80}),
    "augment": ("augmenting", {}),
    "score": ("scoring", {}),
    "simclr": ("pretraining", {"method": "simclr"}),
    "byol": ("pretraining", {"method": "byol"}),
    "open-store": ("store", {}),
    "open-mask-store": ("mask_store", {}),
    "cli-train-resnet18-256-3-classes": ("training", RESNET18 | {"steps": 40, "classes": 3}),
    "cli-train-efficientnet-512": ("training", EFFICIENTNET | {"steps": 8}),
    "cli-label-resnet18-256-3-classes": ("labeling", RESNET18 | {"images": 150, "classes": 3}),
    "cli-label-efficientnet-512": ("labeling", EFFICIENTNET | {"images": 40}),
    "cli-label-12-megapixels": ("labeling", RESNET18 | {"images": 30, "resize": (4000, 3000)}),
    "cli-label-thumbnails": ("labeling", RESNET18 | {"images": 150, "resize": (64, 48)}),
}


def run_case_function(
    case: str, function_name: str, data_directory: Path, temporary_directory: Path
) -> dict[str, float]:
    """Run the case's `prepare_inputs`, `run_ours` or `run_peer` in a subprocess."""
    command = [
        sys.executable,
        __file__,
        data_directory,
        case,
        "--function",
        function_name,
        "--temporary-directory",
        temporary_directory,
    ]
    start_time = time.perf_counter()
    with (temporary_directory / "log").open("w") as log, sample_gpu_utilization() as utilization:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    elapsed = time.perf_counter() - start_time
    if status:
        raise SystemExit(
            f"{case}, {function_name}, failed:\n{(temporary_directory / 'log').read_text()}"
        )
    result = json.loads((temporary_directory / "result").read_text()) or {}
    if utilization and "end_time" in result:
        window = result["end_time"] - result["seconds"], result["end_time"]
        result["utilization"] = average_samples(utilization, *window)
    if case.startswith("cli"):
        result["seconds"] = elapsed
    return {"megabytes": usage.ru_maxrss / 1024} | result


def compare_with_peer(case: str, data_directory: Path, repeat_count: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        run_case_function(case, "prepare_inputs", data_directory, Path(directory))
        pairs = [
            [
                run_case_function(case, function_name, data_directory, Path(directory))
                for function_name in ("run_ours", "run_peer")
            ]
            for _ in range(repeat_count)
        ]
    ratios = [peer_result["seconds"] / our_result["seconds"] for our_result, peer_result in pairs]
    our_result, peer_result = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*pairs, strict=True)
    )
    cells = [
        case,
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})",
        " / ".join(
            f"{our_result['items'] / result['seconds']:.3g}" for result in (our_result, peer_result)
        ),
        " / ".join(f"{result['megabytes']:.0f}" for result in (our_result, peer_result)),
        f"{our_result['data_wait_fraction']:.1%}" if "data_wait_fraction" in our_result else "",
        " / ".join(
            f"{x['utilization']:.0f}%" for x in (our_result, peer_result) if "utilization" in x
        ),
    ]
    return f"| {' | '.join(cells)} |"


def time_help_command() -> float:
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "selftrain_det", "--help"], capture_output=True, check=True
    )
    return time.perf_counter() - start_time


def describe_hardware() -> str:
    # Runs in a subprocess, because later children would inherit this process's peak memory.
    script = (
        "from selftrain_det.config import get_default_config as config;"
        "from selftrain_det.engine.runtime import Runtime; print(Runtime.from_config(config()))"
    )
    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    return f"{processor}; {subprocess.check_output([sys.executable, '-c', script], text=True)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--function", help=argparse.SUPPRESS)
    parser.add_argument("--temporary-directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["DETECTRON2_DATASETS"] = str(data_directory := options.data.absolute())
    if options.function:
        module, settings = CASES[options.cases[0]]
        case_function = getattr(importlib.import_module(f"cases.{module}"), options.function)
        result = case_function(data_directory, options.temporary_directory, **settings)
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized() and result:
            result["megabytes"] = torch.cuda.max_memory_allocated() / 2**20
        (options.temporary_directory / "result").write_text(json.dumps(result))
        return
    print(f"{describe_hardware()}--help takes {time_help_command():.2f} s\n")
    print("Pairs are ours / the peer's. On a GPU, the peak memory is the GPU's.\n")
    print("| Case | Ratio (range) | Images/s | Peak MB | Data wait | GPU utilization |")
    print("|---|---|---|---|---|---|")
    for case in options.cases:
        print(compare_with_peer(case, data_directory, options.turns), flush=True)


if __name__ == "__main__":
    main()
