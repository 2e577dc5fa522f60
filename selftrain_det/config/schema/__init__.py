"""The one declaration of each config key. The defaults are the settings of Zoph et al. 2020."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from selftrain_det.config.schema.base import Section
from selftrain_det.config.schema.data import Dataloader, Datasets, Input
from selftrain_det.config.schema.model import Model
from selftrain_det.config.schema.pretraining import Pretrain
from selftrain_det.config.schema.selftraining import Fusion, SelfTrain
from selftrain_det.config.schema.training import Joint, Solver, Study, Test


class Config(Section):
    """The static type of a `CfgNode` that has these keys, so that mypy checks every access."""

    OUTPUT_DIR: str = "./output"
    """The run directory."""
    SEED: Annotated[int, Field(ge=-1)] = 0
    """The seed of all randomness; -1 draws one and records it."""
    MODEL: Model
    INPUT: Input
    DATASETS: Datasets
    DATALOADER: Dataloader
    SOLVER: Solver
    TEST: Test
    SELFTRAIN: SelfTrain
    FUSION: Fusion
    JOINT: Joint
    STUDY: Study
    PRETRAIN: Pretrain

    if TYPE_CHECKING:

        def clone(self) -> Self: ...
        def defrost(self) -> None: ...
        def dump(self) -> str: ...
