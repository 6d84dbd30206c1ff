"""Each private function of torch and transformers still does what Motley uses it for, and no other is used."""

import ast
import json
import math
from datetime import timedelta
from pathlib import Path

import jinja2
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    AutoTokenizer,
    LlamaConfig,
    LlamaModel,
    MarianConfig,
    MarianModel,
    MixtralConfig,
    MixtralForCausalLM,
    WhisperConfig,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import motley
from motley import private_apis
from tests.oracle import BF16, error

# Names with an underscore that are not torch's or transformers': those of named tuples and the standard library.
OF_PYTHON = {"_asdict", "_fields", "_make", "_replace", "_current_frames", "_exit", "_processes"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(source):
    """The private names that a module imports, looks up by a string, or takes from anything but its own classes."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = set()
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                own.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
                used.add(name)
            case ast.ImportFrom(module=str(path)) | ast.alias(name=path):
                used.update(path.split("."))
    return {name for name in used - own - OF_PYTHON if is_private(name)}


def test_no_other_module_uses_a_private_name():
    files = set(Path(motley.__file__).parent.rglob("*.py")) - {Path(private_apis.__file__)}
    found = {str(file): foreign_private_names(file.read_text(encoding="utf-8")) for file in files}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["torch._x(1)", "self.model._x", "getattr(a, '_x', None)", "from a import _x", "import a._x.b"]
)
def test_a_private_name_is_found(source):
    assert foreign_private_names(source) == {"_x"}


def test_a_chat_template_has_the_functions_and_the_sandbox_of_transformers():
    assert private_apis.compile_chat_template("{{ value | tojson }}").render(value={"é": "<"}) == '{"é": "<"}'
    with pytest.raises(jinja2.TemplateError, match="no system turn"):
        private_apis.compile_chat_template("{{ raise_exception('no system turn') }}").render()
    with pytest.raises(jinja2.exceptions.SecurityError):
        private_apis.compile_chat_template("{{ messages.append(1) }}").render(messages=[])


def test_foreach_add_works_in_place():
    steps = [torch.tensor(1.0), torch.tensor(5.0)]
    private_apis.foreach_add_(steps, [torch.tensor(2.0)] * 2)
    assert [step.item() for step in steps] == [3, 7]


def test_foreach_copy_rounds_sources_of_any_dtype():
    targets = [torch.zeros(2).bfloat16(), torch.zeros(1).bfloat16()]
    private_apis.foreach_copy_(targets, [torch.tensor([1.0, 1 + 2**-10]), torch.tensor([3.0]).bfloat16()])
    assert [target.tolist() for target in targets] == [[1, 1], [3]]


def test_tree_leaves_looks_into_a_models_output():
    hidden = torch.zeros(1)
    assert private_apis.tree_leaves((BaseModelOutput(last_hidden_state=hidden), [None, 2])) == [hidden, None, 2]


def test_foreach_norm_takes_an_order_and_a_dtype():
    tensors = [torch.tensor([3.0, -4.0]).bfloat16(), torch.ones(2).bfloat16()]
    assert [norm.item() for norm in private_apis.foreach_norm(tensors, math.inf)] == [4, 1]
    norms = private_apis.foreach_norm(tensors, 2, torch.float32)
    assert [norm.item() for norm in norms] == pytest.approx([5, math.sqrt(2)], rel=1e-6)


def test_scaled_mm_multiplies_by_both_scales():
    torch.manual_seed(0)
    a, b = torch.randn(16, 32).to(torch.float8_e4m3fn), torch.randn(48, 32).to(torch.float8_e4m3fn)
    scales = torch.tensor(2.0), torch.tensor(0.125)
    got = private_apis.scaled_mm(a, b.T, *scales, out_dtype=torch.float32, use_fast_accum=False)
    assert error(got, a.double() @ b.double().T / 4) <= 1e-6


def compiled_with_a_count(function):
    """The compiled function, and the list of its programs."""
    programs = []

    def backend(graph, _):
        programs.append(graph)
        return graph

    return torch.compile(function, backend=backend, dynamic=False), programs


def test_one_program_serves_all_lengths_of_a_marked_axis():
    double, programs = compiled_with_a_count(lambda x: 2 * x)
    for length in (3, 5, 9):
        x = torch.ones(length)
        private_apis.maybe_mark_dynamic(x, 0)
        assert double(x).sum() == 2 * length
    assert len(programs) == 1


def test_the_compiler_keeps_as_many_programs_as_are_allowed():
    double, programs = compiled_with_a_count(lambda x: 2 * x)
    with torch._dynamo.config.patch(recompile_limit=1):
        private_apis.allow_recompilations(3)
        private_apis.allow_recompilations(2)  # never lowers the limit
        for length in range(2, 7):
            double(torch.ones(length))
    assert len(programs) == 3


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cudnn_attention_hands_its_log_sum_exp_to_its_backward_pass(device):
    """Without a GPU, only the arguments' names and the results' shapes can be checked."""
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 1, 2, 128, 64, device=device).bfloat16()
    shared = {"attn_bias": None, "dropout_p": 0.0, "is_causal": True}
    out, lse, *_ = private_apis.cudnn_attention(q, k, v, compute_log_sumexp=True, **shared)
    unused = q.new_empty((), dtype=torch.int64)
    shared |= {"philox_seed": unused, "philox_offset": unused, "cum_seq_q": None, "cum_seq_k": None}
    gradients = private_apis.cudnn_attention_backward(
        d_out, q, k, v, out, logsumexp=lse.view(1, 2, 128, 1), max_q=128, max_k=128, **shared
    )
    assert [tensor.shape for tensor in (out, *gradients)] == [q.shape] * 4
    if device == "cuda":
        exact = [x.double().requires_grad_() for x in (q, k, v)]
        expected = F.scaled_dot_product_attention(*exact, is_causal=True)
        assert error(out, expected) <= BF16
        assert max(map(error, gradients, torch.autograd.grad(expected, exact, d_out.double()))) <= 2 * BF16


def test_a_model_without_an_auto_class_is_built_with_the_given_attention_and_dtype():
    config = WhisperConfig(d_model=12, encoder_layers=1, encoder_ffn_dim=8, max_source_positions=4)
    model = private_apis.model_from_config(WhisperEncoder, config, attention="eager", dtype=torch.float64)
    assert isinstance(model, WhisperEncoder)
    assert model.config._attn_implementation == "eager"
    assert {weight.dtype for weight in model.parameters()} == {torch.float64}


def test_a_module_is_initialised_as_the_models_config_says():
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=8, hidden_size=32, num_hidden_layers=0, initializer_range=0.5)
    module = nn.Sequential(nn.Linear(100, 100))
    private_apis.initialise_as(LlamaModel(config), module)
    assert module[0].weight.std().item() == pytest.approx(0.5, rel=0.05)
    assert not module[0].bias.any()


def test_a_tokenizer_forgets_the_processor_that_it_came_with(shelf, tmp_path):
    def saved_processor_class():
        tokenizer.save_pretrained(tmp_path)
        return json.loads((tmp_path / "tokenizer_config.json").read_text()).get("processor_class")

    tokenizer = AutoTokenizer.from_pretrained(shelf.llm(), processor_class="LlavaProcessor")
    tokenizer.init_kwargs.pop("processor_class", None)
    assert saved_processor_class() == "LlavaProcessor"
    private_apis.forget_processor_class(tokenizer)
    assert saved_processor_class() is None


def test_a_class_names_the_weights_that_it_expects_to_miss():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
    assert private_apis.expected_missing(LlamaModel(LlamaConfig(**sizes, vocab_size=8))) == []
    marian = MarianModel(MarianConfig(d_model=16, encoder_layers=1, decoder_layers=1, vocab_size=8, pad_token_id=0))
    assert any("embed_positions" in pattern for pattern in private_apis.expected_missing(marian))


def test_reverting_a_conversion_takes_fused_experts_apart():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(**sizes, vocab_size=8, num_hidden_layers=1, num_local_experts=2))
    name = "model.layers.0.mlp.experts.down_proj"
    converter = next(entry for entry in get_model_conversion_mapping(model) if "down_proj" in entry.target_patterns[0])
    apart = private_apis.revert_conversion(model, converter, {name: model.get_parameter(name)})
    assert list(apart) == [f"model.layers.0.mlp.experts.{expert}.w2.weight" for expert in range(2)]
    assert torch.equal(torch.stack(list(apart.values())), model.get_parameter(name))


def test_gloo_with_one_thread_sums():
    group = private_apis.gloo_with_one_thread(torch.distributed.HashStore(), 0, 1, timedelta(seconds=7))
    values = torch.arange(3.0)
    group.allreduce([values]).wait()
    assert values.tolist() == [0, 1, 2]
    assert (group.options._threads, group.options._timeout.seconds) == (1, 7)
