"""The manual's examples, on synthetic posts, with each model at its smallest."""

import inspect
import os
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from judges import tiny_siglip

import captionkit as ck
from captionkit import nn
from captionkit.cli.flags import make_parser
from captionkit.cli.program import main
from captionkit.core.settings import PROFILES, DataSettings, DecodeSettings
from captionkit.data.synthetic import synthetic_styled
from captionkit.metrics.context import DEFAULT_JUDGE
from captionkit.runs import pipeline

PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("nbs/docs/*.md"))]}
TESTED_ELSEWHERE = "## Anybody's system"  # and all that follows it
ONE_AUTHOR = {"README.md", "our-models.md"}
OLLAMA = "http://localhost:11434/v1"


def blocks(page, language):
    "The tests' mock stands in for Ollama."
    text = PAGES[page].replace(OLLAMA, os.environ.get("CAPTIONKIT_SERVER", "mock"))
    text = text.partition(TESTED_ELSEWHERE)[0] if language == "python" else text
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("captionkit ")]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    "A folder with the files that the examples name, and their posts."
    new_model = pipeline.new_model

    def smallest(model, profile, settings):
        particular = {name: value for name, value in PROFILES[profile].items() if PROFILES["cpu"].get(name) != value}
        return new_model(model, "smoke", particular | settings)

    monkeypatch.setattr(pipeline, "new_model", smallest)
    monkeypatch.chdir(tmp_path)
    posts = ck.synthetic_posts("made", users=2, posts_per_user=20)[["image", "caption", "user", "time"]]
    for name, image in zip("beach dog fjord boat a b photos/one".split(), posts.image):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(image, f"{name}.jpg")
    return posts.assign(user=np.where(posts.user == posts.user[0], "u07", "u08"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page, desk):
    (desk.query("user == 'u07'") if page in ONE_AUTHOR else desk).to_csv("posts.csv", index=False)
    given = {"ck": ck, "np": np, "posts": ck.read_posts("posts.csv"), "ids": ["a"], "array": np.ones((1, 4))}
    code = "\n".join(blocks(page, "python"))
    if "styled_posts" in code:
        given["styled_posts"] = synthetic_styled(Path("styled"), ["humorous", "romantic"], images=30)
    if "image_match" in code:
        tiny_siglip(DEFAULT_JUDGE)  # a folder of that name comes before the hub
    exec(code, given)
    runs = re.findall(r'out="(.+?)"', code)
    assert (runs or "ck.score(" in code) and all(len(ck.load(run).styles) for run in runs)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_and_flags_exist(page):
    for words in commands(page):
        assert make_parser().parse_args(words).command == words[0]


def test_every_public_argument_is_explained_with_its_default():
    methods = [getattr(ck.Captioner, name) for name in ("caption", "suggest", "explain", "tensors")]
    functions = [getattr(ck, name) for name in ck.__all__ if name.islower()]
    networks = [nn.MHTN, nn.MHTN.forward, nn.StyleFactualLSTM, nn.StyleFactualLSTM.forward, nn.adaptive_loss]
    kinds = {ck.prepare: DataSettings, ck.Captioner.caption: DecodeSettings}
    for each in [*methods, *functions, *networks]:
        listed = dict(re.findall(r"`(\w+)=?(.*?)`", "".join(re.findall(r"(?m)^ *- (.+?):", each.__doc__))))
        settings = asdict(kinds[each]()) if each in kinds else {}
        assert listed.keys() == {*inspect.signature(each).parameters, *settings} - {"self"}, each
        defaults = {name: repr(value) for name, value in settings.items() if name not in ("max_length", "seed")}
        assert {name: default for name, default in listed.items() if default} == defaults


def test_the_way_from_posts_to_sidecars_runs(desk):
    desk.query("user == 'u07'").to_csv("posts.csv", index=False)
    steps = commands("your-photographs.md")
    for words in steps[1:4]:  # the first imports an export, which test_exports.py does
        assert main(words) == 0
    assert "one.jpg" in Path("choose.html").read_text("utf-8")
    chosen = {"image": ["photos/one.jpg"], "caption": ["Fog at last"], "user": ["u07"], "time": ["2026-12-01"]}
    pd.DataFrame(chosen).to_csv("chosen.csv", index=False)
    for words in steps[4:]:
        assert main(words) == 0
    assert "Fog at last" in Path("photos/one.jpg.xmp").read_text("utf-8") and len(ck.read_posts("more.csv")) == 21
