"""Gradients of several calls, summed for one update."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from motley.engine.model.part import Part


@contextmanager
def adding_to_gradients(parts: Iterable[Part], learners: Collection[str]) -> Iterator[None]:
    """The passes inside add to the gradients that the modules in `learners` hold. If they raise, they add nothing.

    What is held waits aside meanwhile: it has been summed over the ranks, and the passes would sum it again.
    """
    parts = list(parts)
    earlier_parts = [part for part in parts if part.spec.module in learners]
    gradients = {weight: weight.gradient() for part in earlier_parts for weight in part.trained}
    loads = {part.routers: dict(part.routers.loads) for part in parts if part.routers}
    for part in parts:
        part.forget_step()
    try:
        yield
    except BaseException:
        for part in parts:
            part.forget_step()
        raise
    finally:
        for weight, gradient in gradients.items():
            weight.gradient().add_(gradient)
        for routers, earlier_loads in loads.items():
            routers.add(earlier_loads)
