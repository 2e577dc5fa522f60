"""A pre-training run's network with its heads, on disk."""

from pathlib import Path

from selftrain_det.checkpoint.migrations import add_format_version, migrate
from selftrain_det.pretraining.network import Network
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.tensor_io import read_tensor_file, require_matching_keys, write_tensor_file

NETWORK_FILE = "network.pth"


def write_network(directory: Path, network: Network, classes: tuple[str, ...]) -> None:
    content = {"classes": list(classes), "model": network.state_dict()}
    write_tensor_file(directory / NETWORK_FILE, add_format_version("network", content))


def load_network(directory: Path, network: Network, classes: tuple[str, ...]) -> Network:
    """Load the run's weights into `network`. They must have been trained on `classes`."""
    content = migrate("network", read_tensor_file(path := directory / NETWORK_FILE), path)
    if tuple(content["classes"]) != classes:
        raise UserError(f"{path} was trained on other classes. Train it on this data.")
    require_matching_keys(network, content["model"], f"{path} is not of the expected method")
    network.load_state_dict(content["model"])
    return network
