import pytest
import torch
from torch import nn

import selftrain_det
from selftrain_det.solver.build import build_optimizer, compute_learning_rate


def test_cosine_learning_rate_with_warmup():
    solver = selftrain_det.load_config("selftrain_S4_randinit").SOLVER
    learning_rates = [compute_learning_rate(solver, step) for step in (0, 1000, 60_500, 120_000)]
    assert learning_rates == pytest.approx([0.0032, 0.32, 0.16, 0])


def load_solver_config(**overrides):
    schedule = {"BASE_LR": 0.2, "MAX_ITER": 700, "WARMUP_ITERS": 10, "WARMUP_FACTOR": 0.1}
    return selftrain_det.load_config("base/paper", {"SOLVER": schedule | overrides}).SOLVER


def test_multi_step_learning_rate_decays_at_each_milestone():
    solver = load_solver_config(LR_SCHEDULER_NAME="WarmupMultiStepLR", STEPS=(300, 500), GAMMA=0.5)
    expected = {0: 0.02, 5: 0.11, 10: 0.2, 299: 0.2, 300: 0.1, 499: 0.1, 500: 0.05, 699: 0.05}
    assert {step: compute_learning_rate(solver, step) for step in expected} == pytest.approx(
        expected
    )


def test_fixmatch_learning_rate_follows_seven_sixteenths_of_a_cosine():
    """BASE_LR * cos(7 * pi * step / (16 * MAX_ITER)), which is cos(pi * step / 1600) here."""
    solver = load_solver_config(LR_SCHEDULER_NAME="FixMatchCosineLR", WARMUP_ITERS=0)
    learning_rates = [compute_learning_rate(solver, step) for step in (0, 200, 400, 700)]
    assert learning_rates == pytest.approx([0.2, 0.184776, 0.141421, 0.039018], abs=1e-6)


def test_lars_step_matches_formula():
    solver = selftrain_det.load_config("pretrain/byol", {"SOLVER.WEIGHT_DECAY": 0.1}).SOLVER
    layer = nn.Linear(3, 2)
    weight, bias = layer.weight.detach().clone(), layer.bias.detach().clone()
    layer.weight.grad, layer.bias.grad = torch.ones(2, 3), torch.ones(2)
    build_optimizer(layer, solver).step()
    trust_ratio = 0.001 * weight.norm() / (6**0.5 + 0.1 * weight.norm())
    torch.testing.assert_close(
        layer.weight, weight - solver.BASE_LR * trust_ratio * (1 + 0.1 * weight)
    )
    torch.testing.assert_close(layer.bias, bias - solver.BASE_LR)


@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw", "lars"])
def test_a_skipped_first_step_leaves_no_trace(optimizer_name):
    solver = load_solver_config(OPTIMIZER=optimizer_name)

    def train_layer(loss_factors):
        torch.manual_seed(0)
        layer, scaler = nn.Linear(64, 64), torch.GradScaler("cpu")
        optimizer = build_optimizer(layer, solver, skips_steps=True)
        for factor in loss_factors:
            optimizer.zero_grad()
            scaler.scale(factor * layer(torch.ones(64)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return layer.weight

    # Deterministic mode fills uninitialized memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(train_layer([torch.inf, 1, 1]), train_layer([1, 1]))
    finally:
        torch.use_deterministic_algorithms(False)
