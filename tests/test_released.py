"""Users have copied the first release's notebooks, so those keep running unchanged.

fixtures/released_notebooks.json holds their code cells, line by line. It is never remade.
"""

import ast
import importlib
import json
import subprocess
import sys
from functools import partial

import pytest
from conftest import ROOT
from notebooks import check_experiment, code_cells, run_notebook, shared_runs

import captionkit as ck
from captionkit.former import FORMER
from captionkit.models.registry import find_model
from captionkit.study.demo import SYNTHETIC_SETTINGS

RELEASED = {
    name: ["\n".join(lines) for lines in cells]
    for name, cells in json.loads((ROOT / "tests/fixtures/released_notebooks.json").read_bytes()).items()
}
EXPERIMENTS = [name for name in RELEASED if name.startswith("experiments/")]


def statements(cells, imports):
    "The cells' imports, or all their other statements."
    nodes = [node for cell in cells for node in ast.parse(cell).body]
    return [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) == imports]


def imported(cells):
    "The object that each imported name stands for."
    namespace = {}
    exec("\n".join(statements(cells, imports=True)), namespace)
    return namespace


def same_program(cells, others):
    "Whether two notebooks differ only in how they spell the modules that their names come from."
    ours, theirs = imported(cells), imported(others)
    same_objects = ours.keys() == theirs.keys() and all(ours[name] is theirs[name] for name in ours)
    return same_objects and statements(cells, imports=False) == statements(others, imports=False)


def skip_if_unchanged(name):
    today = ROOT / "nbs" / name
    if today.exists() and same_program(RELEASED[name], code_cells(today)):
        pytest.skip("the released notebook is the same program as today's, which the suite runs")


@pytest.mark.parametrize("name", RELEASED)
def test_every_released_import_resolves(name):
    "If one does not, add the name's new home to nbs/former.ipynb."
    homes = [getattr(each, "__module__", "") for each in imported(RELEASED[name]).values()]
    assert any(home.startswith("captionkit.") for home in homes)


@pytest.mark.parametrize(
    "cells, same",
    [
        (["from captionkit.report.tables import to_latex as f  # moved", "f(1)"], True),
        (["from captionkit.report.tables import to_markdown as f", "f(1)"], False),
        (["from captionkit.report.tables import to_latex as g", "f(1)"], False),
        (["from captionkit.report.tables import to_latex as f", "f(2)"], False),
    ],
)
def test_only_a_module_s_name_may_differ_unnoticed(cells, same):
    assert same_program(["from captionkit.tables import to_latex as f", "f(1)"], cells) == same


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_released_experiment_that_differs_from_today_s_still_runs(name, tmp_path, tmp_path_factory, monkeypatch):
    skip_if_unchanged(name)
    monkeypatch.chdir(tmp_path)
    former = {"voice_styled": "styled_comparison"}  # where the released notebook writes those rows
    check_experiment((ROOT / name).stem, RELEASED[name], shared_runs(tmp_path_factory), tmp_path / "out", former)


@pytest.mark.slow
def test_the_released_tour_still_runs_if_it_differs_from_today_s(monkeypatch):
    "Only the number of its synthetic users is changed."
    skip_if_unchanged("index.ipynb")
    monkeypatch.setattr(ck, "synthetic_posts", partial(ck.synthetic_posts, users=24))
    assert run_notebook(RELEASED["index.ipynb"])["table"].system.unique().tolist() == ["repeat_last", "mhtn"]


@pytest.mark.slow
def test_the_released_widgets_open_on_the_demo_and_on_a_run_of_your_own(posts, posts_folder, monkeypatch):
    "Nothing else runs this notebook's last cell. Only the demo's size is changed."
    monkeypatch.setattr(ck, "synthetic_posts", lambda folder: posts)
    monkeypatch.setitem(SYNTHETIC_SETTINGS, "epochs", 1)
    demo = run_notebook(RELEASED["try_it.ipynb"])
    assert len(demo["choices"]) == posts.subject.nunique()
    run = str(demo["captioner"].run.folder.path)
    own = run_notebook(RELEASED["try_it.ipynb"], run=run, images=str((posts_folder / posts.image[0]).parent))
    assert own["captioner"].users == demo["captioner"].users and len(own["choices"]) == len(posts)


@pytest.mark.parametrize("former", FORMER)
def test_a_former_module_imports_and_gives_what_its_new_homes_define(former):
    module = importlib.import_module(f"captionkit.{former}")
    names = [name for home in FORMER[former].split() for name in importlib.import_module(f"captionkit.{home}").__all__]
    assert bool(names) == bool(FORMER[former]) and [name for name in names if not hasattr(module, name)] == []
    with pytest.raises(AttributeError, match=f"captionkit.{former}"):
        module.never_released  # noqa: B018


def test_the_released_entry_point_works_in_a_fresh_interpreter():
    code = "from captionkit.cli import main; main(['--help'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("usage: captionkit")


def test_a_model_is_found_by_its_former_module_and_class():
    from captionkit.models.neural import NeuralModel

    model = find_model("captionkit.models.mhtn:MHTN")
    assert model is find_model("mhtn") and issubclass(model, NeuralModel)
