import pytest
import transformers

from motley import MotleyError
from motley.models.source import Source, edited


@pytest.mark.parametrize("text", ['{"weight_map": {"a": "mod', "{}", "[]"])
def test_a_damaged_list_of_shards_is_named(text, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(MotleyError, match=r"llm\.model: .* has a damaged model\.safetensors\.index\.json"):
        Source.find("llm", str(tmp_path), None).under("embed_tokens.weight")


@pytest.mark.parametrize("depth", ["two", 2.5, None])
def test_a_depth_that_is_no_whole_number_is_refused(depth):
    with pytest.raises(MotleyError, match=r"llm\.config\.num_hidden_layers: expected a whole number"):
        edited(transformers.Qwen3Config(), {"num_hidden_layers": depth}, "llm")
