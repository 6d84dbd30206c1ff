"""Mamba-2's kernels in float64, and the cases that the CPU's and the GPU's tests share."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from motley.kernels.documents import Documents
from motley.kernels.mamba.convolution import causal_convolution
from motley.kernels.mamba.gated_norm import gated_norm
from motley.kernels.mamba.scan import scan
from tests.oracle import error

RAGGED = (1, 30, 1, 1, 31, 64, 3, 2, 140, 17)  # ends inside chunks, and at 32, 64 and 128


def recurrence(x, dt, A, B, C, D, dt_bias, lengths, dt_limit=(0.0, math.inf)):
    steps = torch.logaddexp(dt + dt_bias, dt.new_zeros(())).clamp(*dt_limit)
    B, C = (part.repeat_interleave(x.shape[1] // part.shape[1], dim=1) for part in (B, C))
    rows, y = zip(torch.exp(A * steps), steps[..., None] * x, B, C, strict=True), []
    for length in lengths:
        state = x.new_zeros(*x.shape[1:], B.shape[2])
        for _ in range(length):
            decay, value, write, read = next(rows)
            state = decay[:, None, None] * state + value[:, :, None] * write[:, None]
            y.append((state * read[:, None]).sum(-1))
    return torch.stack(y) + D[:, None] * x


def convolution_by_document(x, weight, bias=None, *, lengths):
    padded = (F.pad(document.T, (weight.shape[1] - 1, 0)) for document in x.split(list(lengths)))
    return F.silu(torch.cat([F.conv1d(part, weight[:, None], bias, groups=len(weight)).T for part in padded]))


def norm_by_group(x, gate, weight, group_width, eps, norm_first):
    before, after = (1, F.silu(gate)) if norm_first else (F.silu(gate), 1)
    groups = [F.rms_norm(group, [group_width], eps=eps) for group in (x * before).split(group_width, dim=1)]
    return torch.cat(groups, dim=1) * after * weight


def errors_against(oracle, kernel, inputs):
    """The relative errors of the output and of every input's gradient."""
    mine = [value.detach().requires_grad_() for value in inputs.values()]
    exact = [value.detach().double().requires_grad_() for value in mine]
    got, expected = kernel(*mine), oracle(*exact)
    assert (got.dtype, got.shape) == (mine[0].dtype, expected.shape)
    outer = torch.randn(got.shape).to(got)
    pairs = zip(
        torch.autograd.grad(got, mine, outer), torch.autograd.grad(expected, exact, outer.double()), strict=True
    )
    return {"y": error(got, expected)} | {name: error(*pair) for name, pair in zip(inputs, pairs, strict=True)}


def assert_within(errors, bound):
    print({name: f"{size:.1e}" for name, size in errors.items()})
    assert all(size <= bound for size in errors.values()), errors


@dataclass(frozen=True)
class ScanCase:
    lengths: tuple[int, ...] = RAGGED
    heads: int = 16  # the gradients of A and dt_bias are sums with random signs: a norm over a few would be luck
    head_dim: int = 8
    groups: int = 2
    state: int = 16
    steps: str = "usual"
    dt_limit: tuple[float, float] = (0.0, math.inf)

    def inputs(self, device, dtype):
        """x, B, C and dt are slices of one projection."""
        torch.manual_seed(0)
        tokens, heads, shared = sum(self.lengths), self.heads, self.groups * self.state
        widths = [heads * self.head_dim, shared, shared, heads]
        x, B, C, dt = torch.randn(tokens, sum(widths)).to(device, dtype).split(widths, dim=1)
        if self.steps == "mixed":
            dt[3::41], dt[5::7] = 1e4, -1e4
        # Were all steps far beyond 300, A's gradient would lie below the range of fp32.
        dt += {"usual": 0, "mixed": 0, "tiny": -25, "large": 6, "huge": 300}[self.steps]
        A, D, dt_bias = -torch.logspace(-1.5, 1, heads), torch.randn(heads), torch.linspace(-4, -2, heads)
        return {
            "x": x.unflatten(1, (heads, -1)),
            "dt": dt,
            "A": A.to(device),
            "B": B.unflatten(1, (self.groups, -1)),
            "C": C.unflatten(1, (self.groups, -1)),
            "D": (D * (self.steps != "tiny")).to(device),  # it would drown what tiny steps add
            "dt_bias": dt_bias.to(device),
        }

    def errors(self, device="cpu", dtype=torch.float32):
        documents = Documents.of(self.lengths, torch.device(device))
        oracle = partial(recurrence, lengths=self.lengths, dt_limit=self.dt_limit)
        kernel = partial(scan, documents=documents, dt_limit=self.dt_limit)
        return errors_against(oracle, kernel, self.inputs(device, dtype))


SCANS = {
    "ragged": ScanCase(),
    "one document": ScanCase(lengths=(400,)),
    "whole chunks": ScanCase(lengths=(128, 64, 64)),
    "one token": ScanCase(lengths=(1,)),
    "documents of one token": ScanCase(lengths=(1,) * 70),
    "empty documents": ScanCase(lengths=(0, 40, 0, 0, 50, 0)),
    "one head a group": ScanCase(heads=3, groups=3, head_dim=16, state=8),
    "odd sizes": ScanCase(heads=3, groups=1, head_dim=24, state=20),
    "limited steps": ScanCase(dt_limit=(0.02, 0.1)),
    **{f"{steps} steps": ScanCase(steps=steps) for steps in ("tiny", "large", "huge", "mixed")},
}


def convolution_errors(lengths, channels, width, biased, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(sum(lengths), channels + 32).to(device, dtype)[:, 16:-16]
    inputs = {"x": x, "weight": torch.randn(channels, width).to(x)}
    inputs |= {"bias": torch.randn(channels).to(x)} if biased else {}
    documents = Documents.of(lengths, x.device)

    def kernel(x, weight, bias=None):
        return causal_convolution(x, weight, bias, documents)

    return errors_against(partial(convolution_by_document, lengths=lengths), kernel, inputs)


def norm_errors(tokens, groups, group_width, device="cpu", dtype=torch.float32, norm_first=False):
    torch.manual_seed(0)
    channels = groups * group_width
    x, gate = (torch.randn(tokens, channels + more).to(device, dtype)[:, more:] for more in (0, 16))
    x[::3] *= 0.01  # rows in which eps matters
    inputs = {"x": x, "gate": gate, "weight": torch.randn(channels).to(x)}
    settings = {"group_width": group_width, "norm_first": norm_first}
    return errors_against(*(partial(norm, **settings, eps=1e-4) for norm in (norm_by_group, gated_norm)), inputs)
