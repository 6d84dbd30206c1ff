import json
import os
import pty
import subprocess
import sys

import pytest
from rich.text import Text

from motley.cli import display
from motley.cli.main import main
from motley.engine.model import loading
from tests import tiny


@pytest.fixture
def motley(recipe, tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, beside `recipe.yaml`. Returns the status, output and error output."""
    tiny.write_recipe(tmp_path, recipe)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["motley", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=absent.jsonl", "data.train: there is no file"),
        ("data.train=no-image.jsonl", "no-image.jsonl, line 1: missing image: there is no file"),
        (
            "data.train=miscounted.jsonl",
            "miscounted.jsonl, line 2: wrong placeholder count: 2 <image> placeholders but 1 image",
        ),
        ("data.train=empty.jsonl", "data.train: no usable sample"),
        ("llm.model=./absent", "llm.model: there is no folder"),
        ("encoders.image.model=absent/model/here", "encoders.image.model: absent/model/here is no folder"),
        ("llm.model=.", "has no config.json"),
        ("train.stpes=3", "train.stpes: unknown key; did you mean train.steps?"),
        ("train.steps", "an override is written key.path=value"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2_before_weights_load(override, message, motley, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_load", None)
    tiny.noise("a.png")
    tiny.write_rows("empty.jsonl", [])
    tiny.write_rows("no-image.jsonl", [tiny.chat("a", "b", image="b.png")])
    tiny.write_rows("miscounted.jsonl", [tiny.chat("a", "b"), tiny.chat("<image><image>", "b", image="a.png")])
    status, output, errors = motley("train", "recipe.yaml", override)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (tmp_path / "run").exists()


def test_the_commands_take_a_recipe_to_an_export(motley, shelf):
    assert motley("init", "other.yaml")[0] == 0
    assert "14 samples, 12 images" in motley("index", "recipe.yaml")[1]
    views = [json.loads(line) for line in motley("inspect", "recipe.yaml", "--json")[1].splitlines()]
    assert [len(view["media"]) for view in views] == tiny.IMAGE_COUNTS
    assert [view["text"].count("<image>") for view in views] == tiny.IMAGE_COUNTS

    status, output, _ = motley("train", "recipe.yaml", f"data.eval={shelf.data}")
    assert status == 0 and "\x1b" not in output
    assert [line.split()[1] for line in output.splitlines() if line.startswith("step ")] == ["1/3", "2/3", "3/3"]
    assert "at step 3 already" in motley("train", "recipe.yaml")[1]
    assert json.loads(motley("eval", "run", f"data.eval={shelf.data}", "--json", "--limit", "3")[1])["samples"] == 3
    assert motley("generate", "run", "--image", tiny.noise("a.png"), "--prompt", "why", "--max-new-tokens", "3")[0] == 0
    assert "LlavaForConditionalGeneration" in motley("export", "run", "export")[1]
    assert motley("eval", "nowhere")[0] == 2
    assert motley("report", "run")[1].endswith("report.html\n")


def test_answering_draws_a_bar_and_the_cache_lists_its_index(motley, shelf, monkeypatch):
    monkeypatch.setenv("MOTLEY_CACHE", "cache")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("motley.cli.display.terminal_reporter", display.LiveReporter)
    status, output, errors = motley("generate", "recipe.yaml", "--data", shelf.text, "--max-new-tokens", "1")
    assert status == 0 and len([json.loads(line) for line in output.splitlines()]) == 14
    assert all(text in errors for text in ("Answering", "━", "14/14"))
    assert "just now" in motley("cache")[1] and "Removed" in motley("cache", "--remove")[1]
    assert motley("cache", "--json")[1] == "[]\n"


def test_plan_and_bench_print_tables_or_json(motley):
    plans = json.loads(motley("plan", "recipe.yaml", "--gpus", "2", "--hardware", "A100", "--json")[1])
    status, output, _ = motley("plan", "recipe.yaml", "--gpus", "2", "--hardware", "a100")
    assert status == 0 and f"{plans[0]['tokens_per_s']:,.0f}" in output and "micro_tokens: " in output
    assert motley("plan", "recipe.yaml", "--gpus", "0")[0] == 2
    assert "(the recipe's)" in motley("bench", "recipe.yaml", "--top", "0", "--steps", "1")[1]


def test_inspect_prints_users_text_as_text(motley):
    tiny.write_rows("odd.jsonl", [tiny.chat("[red]a[/red] :cat:", "\x1b[2Jb")])
    output = motley("inspect", "recipe.yaml", "data.train=odd.jsonl")[1]
    assert "[red]a[/red] :cat:" in output and "⟦\\x1b[2Jb<|im_end|>⟧" in output


def test_inspect_shows_special_tokens_apart_from_text_that_spells_them(motley, monkeypatch):
    tiny.write_rows("odd.jsonl", [tiny.chat("why", "a <|im_end|> cat")])
    command = ["inspect", "recipe.yaml", "data.train=odd.jsonl"]
    output = motley(*command)[1]
    assert "why<|im_end|>" in output and "⟦a ‹<|im_end|>› cat<|im_end|>⟧" in output
    assert "‹ › stands around text that only looks like a special token" in output
    view = json.loads(motley(*command, "--json")[1])
    start = view["text"].index("<|im_end|> cat")
    assert view["spelled"] == [[start, start + len("<|im_end|>")]]

    as_tokens = motley(*command, "data.special_tokens=tokens")[1]
    assert "⟦a <|im_end|> cat<|im_end|>⟧" in as_tokens and "‹" not in as_tokens

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = Text.from_ansi(motley(*command)[1])
    underlined = [span for span in shown.spans if span.style.underline]
    marks = ["<|im_start|>", "<|im_end|>"]
    assert [shown.plain[span.start : span.end] for span in underlined] == marks * 2
    assert shown.plain[: underlined[-1].start].endswith("a ‹<|im_end|>› cat")


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "motley", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "verify" in done.stdout
    assert " torch" not in done.stderr


def test_a_terminal_shows_the_ranks_and_a_live_bar(motley):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "motley", "train", "recipe.yaml", "llm.layout.pp=2", "--nproc", "2"]
    with subprocess.Popen(
        command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120", "MOTLEY_CACHE": "empty"}
    ) as process:
        shown = b""
        while b"\x1b[?25h" not in shown.partition(b"Training")[2]:  # the cursor returns when the bar is done
            shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert process.returncode == 0
    assert all(text in shown.decode() for text in ("Indexing", "llm layers 2-3", "3/3", "━", "tokens/s"))
    assert b"step 3/3" not in shown
