"""`captionkit check` and `caption`, the help, and users' text in what they write."""

import re
import shlex
import shutil
import sys
import warnings

import pandas as pd
import pytest
from conftest import MODELS, api_examples
from PIL import Image

import captionkit as ck
from captionkit.cli import commands, table_commands
from captionkit.cli.flags import make_parser
from captionkit.cli.program import main
from captionkit.report.gallery import Gallery
from captionkit.report.playground import Playground
from captionkit.report.plots import plot_gallery, save_figure
from captionkit.study.sweep_inputs import own_files

TEXTS = ["<script>alert(1)</script>", "$x^2$", "50% & more", "=1+1", "🌅 東京 Привет"]


def check(table, folder, capsys, *flags):
    table.to_csv(folder / "posts.csv", index=False)
    return main(["check", str(folder / "posts.csv"), *flags]), " ".join(capsys.readouterr().out.split())


def test_check_names_the_models_that_train_would_accept(posts, styled, tmp_path, capsys):
    for table, can, cannot in [
        (posts, ["mhtn", "show_tell"], ["sflstm"]),
        (posts.drop(columns="image"), ["repeat_last", "nn_user"], ["mhtn"]),
        (styled, ["sflstm", "senticap"], ["mhtn"]),
        (styled.drop(columns="word_sentiment"), ["sflstm"], ["senticap", "anp_replace"]),
    ]:
        code, report = check(table, tmp_path, capsys)
        named = set(re.search(r"Yes: ([^.]*)\.", report)[1].split(", "))
        assert code == 0 and named >= set(can) and not named & set(cannot)


def test_check_says_what_would_go_wrong(posts, tmp_path, capsys):
    table = ck.prepare(posts).posts.drop(columns=["time", "id"])
    table.loc[0:1, "user"] = "passer-by"
    table.loc[table.split != "train", "caption"] += " zebra"
    table.loc[19, ["image", "caption"]] = table.loc[30, ["image", "caption"]]
    table.loc[5, "image"] = "gone.jpg"
    code, report = check(table, tmp_path, capsys)
    wanted = ["160 posts", "9 users", "1 user(s) have under 5", "No times", "1 held-out posts have the image"]
    wanted += ["1 held-out posts have the caption", "Unknown words", "gone.jpg: No such file"]
    assert code == 1 and [text for text in wanted if text not in report] == []
    code, report = check(table, tmp_path, capsys, "--skip-bad-images", "--set", "min_posts=2")
    assert code == 0 and "1 bad image" in report and "Too few" not in report
    assert check(table[:3], tmp_path, capsys)[0] == 1


def test_the_flags_settle_what_a_table_leaves_open(tmp_path, capsys):
    (path := tmp_path / "mine.csv").write_bytes("Titre;Date\ncafé;03/04/2026\n".encode("cp1252"))
    command = ["import", str(path), "--out", str(tmp_path / "posts.jsonl"), "--user", "007"]
    for flag, value in [("--encoding", "cp1252"), ("--column", "titre=caption --column date=time"), ("--dayfirst", "")]:
        assert main(command) == 1 and flag in capsys.readouterr().err
        command += [flag, *value.split()]
    assert main(command) == 0
    post = ck.read_posts(tmp_path / "posts.jsonl").iloc[0]
    assert (post.caption, post.user, post.time.month) == ("café", "007", 4)


def test_caption_takes_a_folder_and_writes_each_format(mhtn, mhtn_folder, posts, tmp_path, capsys):
    (album := tmp_path / "album/june").mkdir(parents=True)
    images = [shutil.copy(posts.image[n], album / name) for n, name in enumerate(["=a.png", "b", "c.PNG"])]
    (album / "broken.jpg").write_text("not an image")
    command = ["caption", str(mhtn_folder), str(album.parent), "--user", "synthetic-01"]
    assert main(command) == 1 and "--skip-bad-images" in capsys.readouterr().err
    expected = mhtn.caption(images, user="synthetic-01")
    for name in ("out.csv", "out.jsonl", "out.html"):
        assert main([*command, "--skip-bad-images", "--out", str(tmp_path / name)]) == 0
    for table in map(ck.read_posts, [tmp_path / "out.csv", tmp_path / "out.jsonl"]):
        assert table.caption.tolist() == expected and table.image.tolist() == list(map(str, images))
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3 and all(caption in page for caption in expected)
    for wrong in (["--out", str(tmp_path / "out.csv")], ["--out", "out.pdf"], ["--set", "images=x"]):
        assert main([*command, "--skip-bad-images", *wrong]) == 1


def test_captions_stay_text_in_a_gallery_a_picture_and_the_widgets(posts, tmp_path):
    gallery = Gallery(pd.DataFrame({text: [text] for text in TEXTS}, posts.image[:1]), TEXTS[0])
    assert "<script>" not in gallery.page() and "50% &amp; more" in gallery.page() and TEXTS[-1] in gallery.page()
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each character that it draws as a box
        save_figure(plot_gallery(gallery), tmp_path / "gallery.png")
    assert Image.open(tmp_path / "gallery.png").width > 100

    playground = Playground(ck.train(posts, "repeat_last", out=tmp_path / "run"), posts.image[:1])
    playground.history.value = f"5 min | {TEXTS[0]}"
    assert "&lt;script&gt;" in playground.result.value and "<script>" not in playground.result.value


@pytest.mark.parametrize(
    "name", [name.removeprefix("run_") for name in commands.__all__ + table_commands.__all__ if name.startswith("run_")]
)
def test_the_help_has_an_example_that_parses(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    example = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert make_parser().parse_args(example[1:]).command == name


def test_the_manuals_worked_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    try:
        exec(api_examples("Adding a model"), namespace)
        film = ck.train(namespace["posts"], "film", out="runs/film", profile="smoke")
    finally:
        MODELS.pop("favourites", None)
        MODELS.pop("film", None)
    assert type(film.module).__name__ == "FiLMNetwork" and film.losses.val_loss.diff().iloc[-1] < 0
    table = namespace["table"].query("metric == 'cider'")
    assert table.value.item() > 0 and len(namespace["caption"].split()) == 3


def test_a_module_in_the_working_directory_is_found_and_the_path_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    before = list(sys.path)
    (tmp_path / "beside_me.py").write_text("def size(captions, references):\n    return map(len, captions)\n")
    assert {file.name for file in own_files({"metrics": "beside_me:size"})} == {"beside_me.py"}
    assert ck.score({"a": "fog"}, {"a": "mist"}, ["beside_me:size"]).corpus == {"size": 3}
    assert sys.path == before
