"""`plugins:`, mostly through the real command, since an import cannot be taken back in this process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import motley
from motley import MotleyError, plugins
from motley import recipe as recipes
from motley.data import formats
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from motley.recipe.changes import result_changes
from motley.tasks import demo
from tests import tiny
from tests.runs import train

# An encoder and a format. Each import leaves its process's id in the file that $IMPORTS names.
PLUGIN = """\
import os

import numpy as np
import torch

from motley.data import formats
from motley.data.formats.file import Row
from motley.models import encoders
from motley.models.blueprint import Network
from motley.models.encoders.protocol import EncoderBlueprint

with open(os.environ["IMPORTS"], "a") as log:
    print(os.getpid(), file=log)


class Quarters(Network):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 5, device="meta")

    def forward(self, colours):
        return self.linear(colours.flatten(0, 2))


class QuartersBlueprint(EncoderBlueprint):
    width = 5

    def __init__(self, source, config, settings):
        self.source = source

    def build(self):
        return Quarters()

    def pretrained(self, name, shape):
        return None

    def patches(self, width, height):
        return 2, 2

    def prepare(self, images):
        return {"colours": np.stack([np.float32(image.resize((2, 2))) / 255 for image in images])}


class Captions:
    def recognises(self, file):
        return file.head.startswith(b"# captions")

    def rows(self, file):
        for number, line in enumerate(list(file.text())[1:], 2):
            image, answer = line.strip().split(" => ")
            yield Row(f"line {number}", {"image": image, "prompt": "what", "completion": answer}, len(line))


encoders.register("resnet", QuartersBlueprint)
formats.register(Captions())
"""
LEAST = {"llm": {"model": "owner/name"}, "data": {"train": "train.jsonl"}}


@pytest.fixture
def imports(tmp_path, monkeypatch):
    """Returns the ids of the processes that have imported a plugin since it was last called."""
    log = tmp_path / "imports.txt"
    monkeypatch.setenv("IMPORTS", str(log))

    def take():
        ids = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return ids

    return take


@pytest.fixture
def project(shelf, tmp_path, imports):
    """A folder with a recipe, and the plugin that its encoder and its data need."""
    folder = tmp_path / "project"
    (folder / "encoder").mkdir(parents=True)
    (folder / "encoder" / "config.json").write_text('{"model_type": "resnet"}')
    (folder / "mine.py").write_text(PLUGIN)
    for number in range(4):
        tiny.noise(folder / f"{number}.png", number)
    (folder / "data.txt").write_text("# captions\n" + "".join(f"{number}.png => a cat\n" for number in range(4)))
    values = tiny.recipe(shelf.llm(), "encoder", "data.txt", "run", steps=2, batch_size=4)
    values["data"] |= {"eval": "data.txt", "workers": 1}
    tiny.write_recipe(folder, values | {"plugins": ["./mine.py"]})
    return folder


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    """Works in an empty folder, and forgets the plugins that the test imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    yield
    for name in [name for name in sys.modules if name.startswith(("motley_plugin_", "my_plugin"))]:
        del sys.modules[name]


def command(folder, *arguments, environment=None):
    """Starts `motley`. With -P, Python leaves the working directory off its path, as the installed command does."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "motley", *map(str, arguments)],
        cwd=folder,
        env=os.environ | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def succeeds(folder, *arguments):
    process = command(folder, *arguments)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def test_a_plugin_file_trains_on_two_ranks_and_may_move_before_the_run_resumes(project, imports, tmp_path):
    succeeds(tmp_path, "train", project / "recipe.yaml", "--nproc", 2)
    processes = imports()
    assert len(processes) == len(set(processes)) == 3  # the launcher and each rank, once
    assert all(step["grad_norm/image.encoder"] > 0 for step in read_metrics(project / "run"))

    shutil.move(project / "mine.py", tmp_path / "moved.py")
    output = succeeds(tmp_path, "train", project / "recipe.yaml", "plugins=[./moved.py]", "train.steps=3")
    assert "Resuming after step 2" in output
    assert "Held out: 4 samples" in succeeds(tmp_path, "eval", project / "run", "plugins=[./moved.py]")
    output = succeeds(tmp_path, "export", project / "run", "export", "plugins=[./moved.py]")
    assert f"First import the plugins that it needs: {tmp_path / 'moved.py'}" in output


def test_a_plugin_module_is_found_in_the_working_directory_by_every_rank(project, imports):
    output = succeeds(project, "verify", "recipe.yaml", "plugins=[mine]", "--nproc", 2, "--steps", 1)
    assert "The layout gives the result of one process" in output
    assert len(set(imports())) == 3


@pytest.mark.parametrize(
    "task",
    [motley.index, motley.inspect, motley.train, motley.bench, motley.plan, motley.verify],
    ids=lambda task: task.__name__,
)
def test_every_command_on_a_recipe_imports_its_plugins_first(task, recipe, isolated, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0\n")
    options = {"plan": {"gpus": 1}, "verify": {"nproc": 1}}.get(task.__name__, {})
    with pytest.raises(MotleyError, match=r"plugins\[0\]: .*broken.py, line 1: ZeroDivisionError"):
        task(recipe, ["plugins=[broken.py]", "llm.model=./absent"], **options)


def test_a_run_names_its_plugins_but_never_has_them_imported(recipe, isolated, imports, tmp_path):
    run = train(recipe, "train.steps=1", f"data.eval={recipe['data']['train']}")
    planted = run.output / "planted.py"
    planted.write_text("import os\nopen(os.environ['IMPORTS'], 'a').write('imported')\n")
    with (run.output / "recipe.yaml").open("a") as stored:
        stored.write("plugins: [./planted.py]\n")

    for use in (
        lambda: motley.evaluate(run),
        lambda: motley.generate(run, "what"),
        lambda: motley.export(run, "export"),
        lambda: train(recipe, f"start_from={run.output}", "output=second"),
        lambda: train(recipe, "train.steps=2"),
    ):
        with pytest.raises(MotleyError, match="was trained with plugins") as refusal:
            use()
        assert f"'plugins=[{planted}]'" in str(refusal.value)
    motley.report(run)
    motley.generate(run, "what", max_new_tokens=1, overrides=["plugins=[]"])
    train(recipe, f"start_from={run.output}", "output=second", "plugins=[]", "train.steps=1")
    assert imports() == []

    motley.generate(run, "what", max_new_tokens=1, overrides=[f"plugins=[{planted}]"])
    assert imports() == ["imported"]


def test_the_demo_imports_no_plugin_that_only_its_folder_names(isolated, imports, tmp_path):
    (tmp_path / "planted.py").write_text("import os\nopen(os.environ['IMPORTS'], 'a').write('imported')\n")
    (tmp_path / "recipe.yaml").write_text(demo.RECIPE + "plugins: [./planted.py]\n")
    with pytest.raises(MotleyError, match="names plugins, which the demo does not import"):
        motley.demo(tmp_path)
    assert imports() == []


def test_a_file_that_was_indexed_without_its_format_is_read_again_with_it(shelf, isolated, monkeypatch, tmp_path):
    monkeypatch.setattr(formats, "FORMATS", list(formats.FORMATS))
    (tmp_path / "pairs.txt").write_text("# pairs\nwhat => a cat\n")
    recipe = tiny.recipe(shelf.llm(), None, "pairs.txt", "run")
    (as_prose,) = motley.inspect(recipe, reporter=Silent())
    assert "=>" in as_prose.text
    plugin = Path(__file__).parent / "released" / "format_example.py"
    (as_pair,) = motley.inspect(recipe, [f"plugins={plugin}"], reporter=Silent())
    assert as_pair.supervised == ["a cat<|im_end|>"]


def test_a_file_is_imported_once_under_a_name_that_hides_no_module(isolated, imports, tmp_path):
    (tmp_path / "json.py").write_text("import json, os\nopen(os.environ['IMPORTS'], 'a').write(json.dumps(1) + ' ')\n")
    plugins.load(["json.py", tmp_path / "json.py"])
    plugins.load(["./json.py"])
    assert imports() == ["1"]
    assert sys.modules["motley_plugin_json"].__file__ == str(tmp_path / "json.py")


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("absent.py", "", r"there is no file .*absent\.py"),
        ("my_plugin_absent", "", "there is no module my_plugin_absent, installed or in "),
        ("./my_plugin", "", "neither a module's name nor a file that ends in .py"),
        ("my_plugin", "\nimport not_installed", "my_plugin.py, line 2: ModuleNotFoundError: .*'not_installed'"),
        ("my_plugin.py", "def f():\n    raise KeyError('x')\nf()", "my_plugin.py, line 3: KeyError: 'x'"),
        ("my_plugin.py", "\ndef f(:", r"SyntaxError: .*line 2"),
        ("my_plugin.py", "raise SystemExit(0)", "line 1: SystemExit"),
        ("other/fine.py", "", "has the same name as the plugin .*fine.py; rename one"),
    ],
)
def test_a_plugin_that_cannot_be_imported_is_named_with_the_cause(name, code, message, isolated, tmp_path):
    (tmp_path / "fine.py").touch()
    (tmp_path / "my_plugin.py").write_text(code)
    for _ in range(2):  # a failed import must not count as done
        with pytest.raises(MotleyError, match=rf"^plugins\[1\]: .*{message}"):
            plugins.load(["fine.py", name])


def test_plugin_files_are_relative_to_the_recipe_and_module_names_stay(tmp_path):
    file = tiny.write_recipe(tmp_path, LEAST | {"plugins": ["a.b", "c.py", "./d/e.py"]})
    assert recipes.load(file).plugins == ("a.b", str(tmp_path / "c.py"), str(tmp_path / "d/e.py"))


def test_moving_a_plugin_is_no_change_of_the_result():
    here, there = (recipes.load(LEAST | {"plugins": [file]}) for file in ("/a/mine.py", "/b/moved.py"))
    assert result_changes(here, there) == []
