"""Training for RL frameworks: the caller samples, scores and loops, and an `Engine` does the rest."""

from motley.rl.engine import Engine
from motley.rl.rollouts import Rollout

__all__ = ["Engine", "Rollout"]
