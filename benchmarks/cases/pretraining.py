"""SimCLR and BYOL on ResNet-18 at 96 px and batch 128, with data loading, compared with lightly."""

import os
import tempfile
import time
from copy import deepcopy

from cases import count_peer_workers, get_step_counts, is_gpu_available, time_training_command

BATCH_SIZE, IMAGE_SIZE, STEP_COUNT = 128, 96, 6


def prepare_inputs(_data_directory, _temporary_directory, method):
    pass


def run_ours(data_directory, temporary_directory, method):
    overrides = {
        "MODEL.BACKBONE.ARCH": "resnet18",
        "DATASETS.TRAIN": data_directory / "imagenet/train",
        "INPUT.SIZE": IMAGE_SIZE,
        "SOLVER.IMS_PER_BATCH": BATCH_SIZE,
        "OUTPUT_DIR": tempfile.mkdtemp(dir=temporary_directory),
    }
    arguments = [argument for pair in overrides.items() for argument in pair]
    command = ["pretrain", "--config-file", f"pretrain/{method}", *arguments]
    return time_training_command(command, STEP_COUNT, BATCH_SIZE)


def run_peer(data_directory, _temporary_directory, method):
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Disables the version request at import.
    import torch
    import torchvision
    from lightly import loss, transforms
    from lightly.data import LightlyDataset
    from lightly.models import modules
    from lightly.models.utils import update_momentum
    from lightly.utils.lars import LARS

    device = "cuda" if is_gpu_available() else "cpu"
    backbone = torchvision.models.resnet18()
    backbone.fc = torch.nn.Identity()
    if method == "simclr":
        views, criterion = transforms.SimCLRTransform(input_size=IMAGE_SIZE), loss.NTXentLoss(0.1)
        model = torch.nn.Sequential(backbone, modules.SimCLRProjectionHead(512, 512, 128)).to(
            device
        )

        def compute_loss(first_view, second_view):
            return criterion(model(first_view), model(second_view))
    else:
        view_transforms = (
            transforms.BYOLView1Transform(IMAGE_SIZE),
            transforms.BYOLView2Transform(IMAGE_SIZE),
        )
        views, criterion = (
            transforms.BYOLTransform(*view_transforms),
            loss.NegativeCosineSimilarity(),
        )
        online = torch.nn.Sequential(backbone, modules.BYOLProjectionHead(512, 4096, 256))
        model = torch.nn.Sequential(online, modules.BYOLPredictionHead(256, 4096, 256)).to(device)
        target = deepcopy(online).requires_grad_(False)

        def compute_loss(first_view, second_view):
            update_momentum(online, target, 0.99)
            return criterion(model(first_view), target(second_view)) + criterion(
                model(second_view), target(first_view)
            )

    images = LightlyDataset(str(data_directory / "imagenet/train"), transform=views)
    # Surplus samples keep the workers prefetching through the last timed step.
    sampler = torch.utils.data.RandomSampler(images, num_samples=200 * BATCH_SIZE)
    loader = iter(
        torch.utils.data.DataLoader(
            images, BATCH_SIZE, sampler=sampler, num_workers=count_peer_workers()
        )
    )
    optimizer, end_times = LARS(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-6), []
    warmup_steps, steps = get_step_counts(STEP_COUNT)
    for _ in range(warmup_steps + steps):
        compute_loss(*(view.to(device) for view in next(loader)[0])).backward()
        optimizer.step()
        optimizer.zero_grad()
        end_times.append(time.perf_counter())
    return {"seconds": end_times[-1] - end_times[warmup_steps - 1]}
