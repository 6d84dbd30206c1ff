"""`llm.offload` frees the layers' inputs until the backward pass, and changes no gradient."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from motley import MotleyError
from motley import recipe as recipes
from motley.engine.model.offload import InputOffload
from tests import tiny
from tests.oracle import first_step, trainer_of


def step_and_inputs_alive(recipe, *overrides):
    """The first step's gradients, and for each pack which layers' inputs had memory once the last layer had run."""
    inputs, alive = [], []

    def note(*_):
        alive.append([not storage.expired() for storage in inputs])
        inputs.clear()

    with trainer_of(recipe, *overrides) as trainer:
        layers = trainer.rank.parts["llm"].network.blocks()
        for layer in layers:
            layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))
        layers[-1].register_forward_hook(note)
        return first_step(trainer)[1], alive[-1]


@pytest.mark.parametrize(("kind", "recompute"), [("llama", "blocks"), ("llama", "selective"), ("gemma2", "blocks")])
def test_inputs_leave_and_the_gradients_stay_the_same(kind, recompute, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind), None, shelf.text, tmp_path / "run")
    expected, kept = step_and_inputs_alive(recipe, f"llm.recompute={recompute}")
    gradients, offloaded = step_and_inputs_alive(recipe, f"llm.recompute={recompute}", "llm.offload=true")
    assert kept[1:] == [True, True, True]
    assert offloaded[1:] == [False, False, True]  # transformers' own code holds on to the first
    assert all(torch.equal(gradients[name], wanted) for name, wanted in expected.items())


def test_a_compiled_layer_lets_go_of_its_input_too():
    weight = torch.randn(8, 8, requires_grad=True)

    def layer(x):
        return checkpoint(lambda x: (x @ weight).sin(), x, use_reentrant=False)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    offload = InputOffload()
    start = torch.randn(5, 8, requires_grad=True)
    hidden = expected = start * 2
    storages = []
    for _ in range(3):
        storages.append(StorageWeakRef(hidden.untyped_storage()))
        hidden = offload.run(compiled, hidden)
        expected = layer(expected)
    assert [storage.expired() for storage in storages[1:]] == [True, False]
    torch.testing.assert_close(torch.autograd.grad(hidden.sum(), weight), torch.autograd.grad(expected.sum(), weight))


def test_it_brings_recomputation_with_it_and_is_refused_without(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run")
    assert recipes.load(recipe, ["llm.offload=true"]).llm.recompute == "blocks"
    with pytest.raises(MotleyError, match=r"llm\.offload: is for recomputed layers"):
        recipes.load(recipe, ["llm.offload=true", "llm.recompute=none"])
