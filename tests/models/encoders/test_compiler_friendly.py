import copy

import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN

from motley.models.encoders.compiler_friendly import replace_norms_and_activations
from tests.oracle import error


@pytest.mark.parametrize("activation", ["gelu_pytorch_tanh", "gelu_new"])
def test_what_the_compiler_is_given_equals_the_original_in_float64(activation, monkeypatch):
    torch.manual_seed(0)
    layer = nn.Sequential(nn.LayerNorm(24, eps=0.1), ACT2FN[activation])
    for weight in layer.parameters():
        nn.init.normal_(weight, std=3)
    original, x, outer = copy.deepcopy(layer).double(), (2 + torch.randn(5, 24)).requires_grad_(), torch.randn(5, 24)
    expected = original(x.double())
    replace_norms_and_activations(layer)
    assert not {type(own) for own in layer} & {type(own) for own in original}
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    got = layer(x)
    assert error(got, expected) <= 1e-6
    mine = torch.autograd.grad(got, [x, *layer.parameters()], outer)
    theirs = torch.autograd.grad(expected, [x, *original.parameters()], outer.double())
    assert max(map(error, mine, theirs)) <= 1e-6
