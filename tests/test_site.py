"""What the site's pages are made from. Rendering them needs Quarto and minutes, so `make docs` checks that."""

import json

import pytest
from conftest import ROOT

from captionkit.cli.site import stage_notebook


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
