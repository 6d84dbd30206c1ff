"""The gated delta rule, token by token."""

import torch


def recurrence(q, k, v, log_decay, beta, lengths):
    shares = v.shape[1] // q.shape[1]
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = q.repeat_interleave(shares, 1) * q.shape[2] ** -0.5, k.repeat_interleave(shares, 1)
    starts, results = {sum(lengths[:number]) for number in range(len(lengths))}, []
    for token in range(len(v)):
        if token in starts:
            state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
        state = state * log_decay[token].exp()[:, None, None]
        key = k[token, :, :, None]
        state = state + beta[token, :, None, None] * key * (v[token, :, None] - key.mT @ state)
        results.append((q[token, :, None] @ state)[:, 0])
    return torch.stack(results)
