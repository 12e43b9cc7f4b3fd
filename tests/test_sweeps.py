import shlex
import subprocess
import sys

import nbformat
import pandas as pd
import pytest

from captionkit.cli.program import main
from captionkit.report.latex import to_latex
from captionkit.report.tables import TIDY, read_results, side_by_side, to_markdown, write_results
from captionkit.study.sweeps import Sweep, make_cell

JOB = f"""
import os
assert model != "broken" or os.path.exists("mended"), "no such model"
if os.path.exists(f"kill {{seed}}"):
    os.remove(f"kill {{seed}}")
    os.kill(os.getpid(), 9)
open("calls", "a").write(f"{{model}} {{seed}} {{settings}}\\n")
open(results, "w").write("{",".join(TIDY)}\\ntoy,ignored,cider," + str(seed) + ",,,measured")
"""
# `python -m papermill` finds this in the workspace first. It runs the job without the cost of a kernel.
STAND_IN = f"""
import sys
open(sys.argv[2], "w").close()
exec({JOB!r}, {{"settings": ""}} | dict(zip(sys.argv[4::3], sys.argv[5::3])))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    "A workspace whose notebook only records how it was called."
    folder = tmp_path / "my studies"
    folder.mkdir()
    parameters = nbformat.v4.new_code_cell(
        "model = ''\nseed = 0\nsettings = ''\nresults = ''", metadata={"tags": ["parameters"]}
    )
    notebook = nbformat.v4.new_notebook(cells=[parameters, nbformat.v4.new_code_cell(JOB)])
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "python3"}
    nbformat.write(notebook, folder / "job.ipynb")
    (folder / "papermill.py").write_text(STAND_IN)
    systems = "systems =\n  broken\n  small: model=mhtn width=8 backbone_weights='a b; $(c)'"
    (folder / "settings.ini").write_text(
        f"[captionkit]\nruns = runs\n[sweep toy]\nnotebook = job.ipynb\nseed = 1, 2\n{systems}"
    )
    monkeypatch.chdir(folder)
    return folder


def test_a_sweep_shards_carries_on_past_a_failure_and_skips_what_is_finished(folder, capsys):
    small = "width=8 'backbone_weights=a b; $(c)'"
    assert main(["sweep", "toy", "--shard", "1/2"]) == 1
    assert "Failed: broken-2" in (report := capsys.readouterr().err) and "no such model" in report
    assert (folder / "calls").read_text().splitlines() == [f"mhtn 2 {small}"]

    assert main(["sweep", "toy", "--shard", "0/2", "--dry-run"]) == 0
    subprocess.run([sys.executable, "-m", *shlex.split(capsys.readouterr().out.splitlines()[1])], check=True)
    (folder / "mended").touch()
    assert main(["sweep", "toy"]) == 0
    assert (folder / "calls").read_text().splitlines() == [
        f"mhtn 2 {small}",
        f"mhtn 1 {small}",
        "broken 1 ",
        "broken 2 ",
    ]
    table = pd.read_csv(folder / "runs/sweeps/toy/results.csv")
    assert table[["system", "seed", "value"]].values.tolist() == [
        [name, n, n] for name in ("broken", "small") for n in (1, 2)
    ]
    assert len(list(folder.glob("runs/sweeps/toy/*.ipynb"))) == 4


def test_a_killed_cell_is_run_again_and_a_finished_one_is_not(folder):
    (folder / "kill 2").touch()
    sweep = Sweep("toy", {"systems": "mhtn"})
    assert list(sweep.run()) == [sweep.cells[1].name] and len(sweep.gather()) == 1
    assert sweep.run() == {} and (folder / "calls").read_text().splitlines() == ["mhtn 1 ", "mhtn 2 "]


@pytest.mark.slow
def test_papermill_itself_gets_the_settings_as_written_and_its_error_is_reported(folder):
    (folder / "papermill.py").unlink()
    (reason,) = Sweep("toy", {"seed": "1"}).run().values()
    assert reason.startswith("AssertionError: no such model (see ")
    assert (folder / "calls").read_text() == "mhtn 1 width=8 'backbone_weights=a b; $(c)'\n"


def test_a_study_reads_a_sweep_whose_notebook_is_missing_but_no_job_starts(folder):
    sweep = Sweep("toy", {"notebook": "gone.ipynb", "systems": "mhtn", "dataset": "a, b", "decoding": "beam=2"})
    assert sweep.requests() == {"mhtn": [{"model": "mhtn", "seed": seed} for seed in "12"]}
    with pytest.raises(FileNotFoundError, match="gone.ipynb is missing"):
        sweep.run()


def test_editing_a_sweep_renames_only_the_cells_that_changed(folder):
    def names(**changes):
        return {cell.name for cell in Sweep("toy", changes).cells}

    assert names() < names(seed="1, 2, 3") and not names() & names(epochs="3")


def test_a_data_set_s_profile_reaches_a_model_that_is_named_by_its_module(folder):
    def name(width):
        (folder / "settings.ini").write_text(f"[captionkit]\n[profile cpu_synthetic]\ncdpic.width = {width}\n")
        return make_cell({"model": "captionkit.models.personal.cdpic:CDPIC"}, {}, {"model": ""}).name

    assert name(8) != name(16)


@pytest.mark.parametrize(
    "arguments, message", [(["toi"], "Did you mean 'toy'"), (["toy", "--shard", "2/2"], "from 0 to n - 1")]
)
def test_a_bad_request_is_named(folder, capsys, arguments, message):
    assert main(["sweep", *arguments]) == 1 and message in capsys.readouterr().err


def test_names_stay_text_in_every_export(tmp_path, capsys):
    names = ["=1+1", "50% & $x^2$", "<b>a|b</b> [c](d)", "NA"]
    table = pd.DataFrame(
        {"dataset": "toy", "system": names, "metric": "cider", "value": -0.5, "low": -0.6, "high": 0.1}
    )
    write_results(table, tmp_path / "t.csv")
    assert "toy,'=1+1,cider,-0.5" in (tmp_path / "t.csv").read_text()
    wide = side_by_side(read_results(tmp_path / "t.csv"), 100)
    assert wide.index.tolist() == names
    assert r"| &lt;b&gt;a\|b&lt;/b&gt; [c\](d) | -50.0 [-60.0, 10.0] |" in to_markdown(wide)
    assert r"50\% \& \$x\textasciicircum{}2\$ & -50.0" in to_latex(wide)
    assert main(["table", str(tmp_path / "t.csv"), "--format", "latex", "--scale", "100"]) == 0
    assert capsys.readouterr().out.strip() == to_latex(wide)
