import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from motley.models.llm.sampling import Sampler, Sampling

PROMPTS, TOKENS = 100, 100


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 99, 1.0), (0.6, 5, 1.0), (2.0, 9, 0.7), (1.0, 9, 1e-3)]
)
def test_draws_follow_the_distribution_that_transformers_samples_from(temperature, top_k, top_p):
    logits = 1.5 * torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    warped = logits
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        warped = warper(None, warped)
    expected = warped.softmax(dim=1)[0]

    sampler = Sampler(Sampling(temperature, top_k, top_p), range(PROMPTS))
    draws = torch.cat([sampler.with_noise(logits.expand(PROMPTS, -1)).argmax(dim=1) for _ in range(TOKENS)])
    shares = draws.bincount(minlength=12) / len(draws)
    standard_error = (expected * (1 - expected) / len(draws)).sqrt()  # 0 for a token that must never be drawn
    assert ((shares - expected).abs() <= 4 * standard_error).all()
