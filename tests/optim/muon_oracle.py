"""Muon in float64 and by singular values, and weights to try an update rule on."""

import math

import torch

from motley.engine.model.weights import MasterWeight, Weight
from motley.engine.step.optimizer import ALONE
from motley.models.blueprint import Role, whole
from motley.optim.muon import Muon


def orthogonalised(matrix):
    """The iteration is a polynomial of the singular values, and leaves the singular vectors alone."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh


class ExactMuon:
    """For one weight that stacks so many matrices."""

    def __init__(self, value, matrices, settings):
        self.value, self.matrices, self.settings = value.double().cpu(), matrices, settings
        self.momentum = torch.zeros_like(self.value)

    def step(self, gradient, lr):
        beta, gradient = self.settings.momentum, gradient.double().cpu()
        self.momentum = beta * self.momentum + (1 - beta) * gradient
        stack = ((1 - beta) * gradient + beta * self.momentum).view(self.matrices, -1, gradient.shape[-1])
        update = torch.stack([orthogonalised(matrix) for matrix in stack]) * 0.2 * math.sqrt(max(stack.shape[1:]))
        self.value = self.value * (1 - lr * self.settings.weight_decay) - lr * update.view_as(self.value)


def weight_of(name, value, dtype=torch.float32):
    kind = Weight if dtype == torch.float32 else MasterWeight
    parameter = torch.nn.Parameter(value.to(dtype, copy=True))
    weight = kind(name, Role.DENSE, tuple(value.shape), whole(value.shape), parameter, False, True, ALONE)
    weight.value().copy_(value)
    return weight


def beside_torchs_muon(settings, device, shapes=((96, 96), (64, 320), (320, 64), (320, 64), (96, 128))):
    """Three steps in bf16. Yields each weight with its whole change under Motley, torch and float64."""
    torch.manual_seed(0)
    starts = [torch.randn(shape, device=device) for shape in shapes]
    weights = [weight_of(str(number), start, torch.bfloat16) for number, start in enumerate(starts)]
    rule = Muon(weights, settings, {weight.name: 1 for weight in weights}, torch.bfloat16, ALONE)
    theirs = [torch.nn.Parameter(start.clone()) for start in starts]
    optimizer = torch.optim.Muon(theirs, 0.1, settings.weight_decay, settings.momentum, adjust_lr_fn="match_rms_adamw")
    exact = [ExactMuon(start, 1, settings) for start in starts]
    for _ in range(3):
        for weight, parameter, oracle in zip(weights, theirs, exact, strict=True):
            weight.main_grad.total = torch.randn_like(weight.parameter)
            parameter.grad = weight.main_grad.total.float() / 3
            oracle.step(parameter.grad, 0.1)
        rule.update(0.1, torch.tensor(3.0, device=device), torch.tensor(0.0, device=device))
        optimizer.step()
    for start, weight, parameter, oracle in zip(starts, weights, theirs, exact, strict=True):
        yield weight, *(end.detach().cpu().double() - start.cpu() for end in (weight.value(), parameter, oracle.value))
