"""Runs a notebook's code in the test's own process, which saves a kernel and its imports, and checks what it wrote."""

import ast
import json
import re
import warnings

import matplotlib
import numpy as np
import pandas as pd
from conftest import ROOT
from PIL import Image

from captionkit.core.settings import NoEffect

TIDY = ["dataset", "system", "metric", "value", "low", "high", "source"]


def code_cells(path):
    cells = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def run_cell(source, namespace):
    "As a kernel does: the last expression is rendered."
    tree = ast.parse(source)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    name = "<cell>"
    exec(compile(tree, name, "exec"), namespace)
    if last:
        shown = eval(compile(ast.Expression(last.value), name, "eval"), namespace)
        namespace["Out"].append(getattr(shown, "_repr_html_", shown.__repr__)())


def run_notebook(cells, **parameters):
    "The notebook's variables. As papermill does, this puts the parameters in a cell of their own after the first."
    injected = "\n".join(["# Parameters", *(f"{name} = {value!r}" for name, value in parameters.items())])
    namespace = {"Out": [], "__name__": "__main__"}
    with matplotlib.rc_context():
        for source in [cells[0], injected, *cells[1:]]:
            run_cell(source, namespace)
    return namespace


def shared_runs(tmp_path_factory):
    "One runs folder for each pytest worker, so that a model which several notebooks want is trained once."
    return tmp_path_factory.getbasetemp() / "experiment runs"


def check_table(path):
    table = pd.read_csv(path)
    assert list(table.columns[:7]) == TIDY, path.name
    assert set(table.source) <= {"measured", "published"}, path.name
    measured = table[table.source == "measured"]
    assert set(measured.dataset) == {"synthetic"}, path.name
    assert measured[["system", "metric"]].notna().all(axis=None), path.name
    explained = measured.get("note", pd.Series(index=measured.index)).astype("str").str.contains("unavailable: ")
    assert measured[~np.isfinite(measured.value) & ~explained].empty, path.name
    assert not (measured.low > measured.high).any(), path.name


def check_figure(path):
    "Frames and text are grey. Data has a colour."
    with Image.open(path) as image:
        assert image.convert("RGB").convert("HSV").getchannel("S").getextrema()[1] > 100, path.name


def promised_files(name):
    "The files that the manual says a notebook writes."
    manual = (ROOT / "nbs/docs/running.md").read_text(encoding="utf-8")
    (row,) = re.findall(rf"^\| \[{name}\].*", manual, re.MULTILINE)
    files = ["results.csv"] if "`results`" in row else re.findall(r"`(\w+\.(?:csv|png))`", row)
    assert files, f"the manual names no file of {name}"
    return sorted(files)


def declared(cells):
    "The names of a notebook's parameters."
    exec(cells[0], namespace := {})
    return [name for name in namespace if name != "__builtins__"]


def check_experiment(name, cells, runs, out):
    "Run an experiment at the smoke profile. It must write just what it promises, and no setting may raise an alarm."
    parameters = {"figures": str(out)} if "figures" in declared(cells) else {"results": str(out / "results.csv")}
    if {"datasets", "settings"} <= set(declared(cells)):
        parameters["settings"] = "learning_rate=0.003"  # a system's two tuning runs become one
    with warnings.catch_warnings(action="error", category=NoEffect):
        variables = run_notebook(cells, profile="smoke", runs=str(runs), **parameters)
    assert sorted(path.name for path in out.iterdir()) == promised_files(name)
    for path in out.glob("*.csv"):
        check_table(path)
    for path in out.glob("*.png"):
        check_figure(path)
    return variables
