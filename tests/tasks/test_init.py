import motley
from motley.engine.logging.reporter import Silent
from tests import tiny


def test_the_recipe_that_init_writes_cuts_no_chat(shelf, tmp_path):
    answer = "a" + " cat" * 5000
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data" / "train.jsonl", [tiny.chat("what", answer)])
    models = ["encoders=null", f"llm.model={shelf.llm(max_position_embeddings=8192)}"]
    inspection = motley.inspect(motley.init(tmp_path), models, reporter=Silent())
    assert [view.supervised for view in inspection] == [[f"{answer}<|im_end|>"]]
    assert inspection.summary().lengths.most > 5000
    assert inspection.summary().truncated == 0
