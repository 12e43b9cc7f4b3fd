"""What the site's pages are made from. Rendering them needs Quarto and minutes, so `make docs` checks that."""

import json
import shutil

import pytest
from conftest import ROOT

from captionkit.cli.site import quarto_settings, stage_notebook


def prose(path):
    cells = json.loads(path.read_bytes())["cells"]
    return [line.strip() for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"]]


@pytest.mark.parametrize("name", ["experiments/03_probe_mhtn", "data/formats/attend2u", "study/study", "index"])
def test_a_page_keeps_all_the_prose_below_its_title_and_summary(name, tmp_path):
    source, page = ROOT / f"nbs/{name}.ipynb", tmp_path / "page.ipynb"
    stage_notebook(source, page)
    title, *rest = filter(None, prose(source))
    assert list(filter(None, prose(page))) == rest[rest[0].startswith("> ") :]
    assert title.removeprefix("# ") in "".join(json.loads(page.read_bytes())["cells"][0]["source"])


def test_the_sidebar_has_each_page_of_the_manual_once(tmp_path):
    (tmp_path / "nbs").mkdir()
    shutil.copy(ROOT / "README.md", tmp_path / "index.md")
    manual = quarto_settings(tmp_path)["website"]["sidebar"]["contents"][2]["contents"]
    pages = ["data/README.md", *(f"nbs/docs/{page.name}" for page in ROOT.glob("nbs/docs/*.md"))]
    assert sorted(entry["href"] for entry in manual) == sorted(pages)
