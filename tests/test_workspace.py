"""The notebooks, their export, the command and the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
from conftest import ROOT
from notebooks import code_cells

import captionkit as ck
from captionkit.cli.program import main

BIN = Path(sys.executable).parent
EXPERIMENTS = sorted((ROOT / "nbs/experiments").glob("*.ipynb"))


def sources(folder):
    return {file.relative_to(folder): file.read_text(encoding="utf-8") for file in folder.rglob("*.py")}


def test_the_package_is_the_export_of_the_notebooks_and_cleaning_keeps_the_tags(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for command in ("nbdev-clean", "nbdev-export"):
        subprocess.run([BIN / command], cwd=tmp_path, check=True)
    assert sources(tmp_path / "captionkit") == sources(ROOT / "captionkit"), "run `make export`"
    assert EXPERIMENTS
    for notebook in EXPERIMENTS:
        cells = json.loads((tmp_path / notebook.relative_to(ROOT)).read_text(encoding="utf-8"))["cells"]
        assert [tag for cell in cells for tag in cell["metadata"].get("tags", [])] == ["parameters"]


def test_the_public_names():
    names = "Captioner Model compare evaluate fetch items load prepare read_posts register score similarity"
    names += " synthetic_posts train"
    assert sorted(ck.__all__) == names.split() and set(ck.__all__) <= set(dir(ck))
    assert [getattr(ck, name).__name__ for name in ck.__all__] == ck.__all__


def test_the_command_trains_captions_and_evaluates(posts, posts_folder, tmp_path, capsys):
    table, run = str(posts_folder / "posts.csv"), str(tmp_path / "run")
    assert main(["train", table, "--out", run, "--profile", "smoke", "--set", "epochs=1"]) == 0
    assert main(["caption", run, posts.image[0], "--user", "synthetic-02", "--set", "beam=2"]) == 0
    assert main(["evaluate", run, table, "--split", "val"]) == 0
    printed, captioner = capsys.readouterr().out, ck.load(run)
    assert captioner.caption(posts.image[0], user="synthetic-02", beam=2) in printed
    assert str(round(ck.evaluate(captioner, posts, "val").corpus["bleu1"], 4)) in printed
    assert main(["train", "nowhere.csv", "--out", run]) == 1 and "nowhere.csv" in capsys.readouterr().err


@pytest.mark.slow
def test_the_demo_takes_a_table_and_needs_no_network(posts, posts_folder, tmp_path):
    command = [BIN / "captionkit", "demo", posts_folder / "posts.csv", "--out", tmp_path, "--set", "profile=smoke"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert printed.strip().endswith("gallery.png") and (tmp_path / "gallery.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "gallery.html").read_text(encoding="utf-8").count("<img") == 4


def prose(page):
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".md":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def anchors(page):
    "As GitHub and the site name the headings."
    with redirect_stdout(StringIO()) as entries:
        if page.name == "reference.ipynb":
            exec(*code_cells(page), {})
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?s)```.*?```", "", f"{prose(page)}\n{entries.getvalue()}"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), ROOT / "data/README.md", *ROOT.glob("nbs/docs/*.md"), *ROOT.glob("nbs/**/*.ipynb")]
    pattern = r"\]\(([\w./-]+\.(?:md|ipynb|png|svg|csv))?(?:#([\w-]+))?\)"
    pages = [page for page in pages if ".ipynb_checkpoints" not in page.parts]
    links = [
        (page, page.parent / (file or page.name), place)
        for page in pages
        for file, place in re.findall(pattern, prose(page))
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert links and [(page.name, target.name, place) for page, target, place in broken] == []


def test_links_lead_from_the_tour_through_every_experiment_in_order():
    for page, following in zip([ROOT / "nbs/index.ipynb", *EXPERIMENTS], EXPERIMENTS):
        assert f"{following.name})" in "".join(json.loads(page.read_bytes())["cells"][-1]["source"]), page.name
