"""Anybody's system: its items, its captions in any container, and its place in a comparison."""

import json
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from conftest import MODELS, api_examples
from judges import tiny_clip, tiny_siglip

import captionkit as ck
from captionkit.cli.program import main
from captionkit.metrics.instruments import MARK
from captionkit.report.tables import read_results

EVERY = "cider image_match image_rank image_top1 invented copied authorship detectable".split()


@pytest.fixture(scope="module")
def parrot(posts, tmp_path_factory):
    return ck.train(posts, "repeat_last", out=tmp_path_factory.mktemp("outside") / "parrot")


@pytest.fixture(scope="module")
def theirs(posts):
    "An outside system that does what `repeat_last` does."
    return {item.id: item.history[-1]["caption"] for item in ck.items(posts).itertuples()}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return tiny_siglip(tmp_path_factory.mktemp("judge"))


def as_table(captions):
    return pd.DataFrame({"id": list(captions), "caption": list(captions.values())})


def test_an_item_has_what_our_models_get_and_never_its_own_caption(mhtn, posts):
    items, ours = ck.items(posts), ck.evaluate(mhtn, posts).per_item
    assert list(items) == ["id", "image", "user", "time", "style", "hint", "history"]
    assert items.id.tolist() == ours.index.tolist()
    for item in items.itertuples():
        earlier = posts[(posts.user == item.user) & (posts.time < item.time)]
        assert [post["caption"] for post in item.history] == earlier.caption.tolist()
        asked = {"user": item.user, "time": item.time, "style": item.style, "history": item.history}
        assert mhtn.caption(item.image, **asked) == ours.caption[item.id]
    assert ck.items(posts, max_history=2).history.tolist() == [history[-2:] for history in items.history]
    assert ck.items(posts, max_history=0).history.tolist() == [[]] * len(items)


def test_long_histories_are_cut_aloud_unless_all_are_asked_for(tmp_path):
    captions = [f"walk a{'a' * (day // 10)} b{'b' * (day % 10)}" for day in range(100)]
    diary = pd.DataFrame({"user": "ann", "time": pd.date_range("2026-01-01", periods=100), "caption": captions})
    with pytest.warns(UserWarning, match="10 histories were cut to their latest 50"):
        cut = ck.items(diary).history
    whole = ck.items(diary, max_history=None).history
    assert len(whole[0]) == 90 and cut.tolist() == [history[-50:] for history in whole]
    diary.assign(image="a.jpg").to_csv(tmp_path / "diary.csv", index=False)
    for most, length in {"all": 90, "3": 3}.items():
        out = tmp_path / f"{most}.jsonl"
        assert main(["items", str(tmp_path / "diary.csv"), "--max-history", most, "--out", str(out)]) == 0
        assert len(pd.read_json(out, lines=True).history[0]) == length


def test_a_validation_item_sees_no_test_post(posts):
    upside_down = posts.assign(split=np.tile(["test"] * 2 + ["train"] * 16 + ["val"] * 2, 8))
    assert ck.items(upside_down, "val").history.map(len).tolist() == [16, 17] * 8


def test_items_take_the_data_settings_or_a_prepared_table(posts, tmp_path):
    run = ck.train(posts, "repeat_last", out=tmp_path, test_share=0.3, max_words=4)
    wanted = ck.evaluate(run, posts).per_item
    prepared = ck.prepare(posts, test_share=0.3, max_words=4)
    assert ck.items(posts, test_share=0.3, max_words=4).id.tolist() == wanted.index.tolist()
    assert ck.items(prepared).id.tolist() == wanted.index.tolist() != ck.items(posts).id.tolist()
    assert ck.evaluate(wanted.caption, posts, test_share=0.3, max_words=4).per_item.equals(wanted)
    assert ck.evaluate(wanted[["caption"]], prepared).per_item.equals(wanted)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet", "a.xlsx", "a.json", "coco.json"])
def test_every_file_scores_as_the_run_that_wrote_the_same_captions(name, parrot, theirs, posts, tmp_path):
    ours, path = ck.evaluate(parrot, posts), tmp_path / name
    table = as_table(theirs)[::-1].rename(columns={"id": " ID"})
    {
        "a.csv": lambda: table.to_csv(path, index=False, sep=";"),
        "a.tsv": lambda: table.to_csv(path, index=False, sep="\t"),
        "a.jsonl": lambda: table.to_json(path, orient="records", lines=True),
        "a.parquet": lambda: table.to_parquet(path),
        "a.xlsx": lambda: table.to_excel(path, index=False),
        "a.json": lambda: path.write_text(json.dumps(theirs)),
        "coco.json": lambda: ours.to_coco(path),
    }[name]()
    scores = ck.evaluate(path, posts)
    assert scores.per_item.equals(ours.per_item) and scores.table().equals(ours.table())
    assert ck.compare({"ours": ours, "theirs": scores}).p.dropna().eq(1).all()


def test_a_rescored_file_keeps_its_users_and_so_its_p(mhtn, parrot, theirs, posts):
    first, ours = ck.evaluate(mhtn, posts, metrics="cider"), ck.evaluate(parrot, posts, metrics="cider")
    wanted, references = ck.compare({"a": first, "b": ours}), ours.per_item.references
    for scores in (ck.evaluate(theirs, posts, metrics="cider"), ck.score(theirs, references, "cider", posts=posts)):
        pd.testing.assert_frame_equal(ck.compare({"a": first, "b": scores}), wanted)
    with pytest.raises(ValueError, match=r"users differ.*evaluate\(captions, posts\)"):
        ck.compare({"a": first, "b": ck.score(theirs, references, "cider")})


def test_missing_and_unknown_ids_are_both_listed(theirs, posts):
    first, second, *rest = theirs
    with pytest.raises(ValueError, match=f"2 missing: '{first}', '{second}'. 1 unknown: 'stray'"):
        ck.evaluate({key: theirs[key] for key in rest} | {"stray": "a dog"}, posts)
    with pytest.raises(ValueError, match=f"1 unknown: '{posts.id[0]}'"):
        ck.evaluate(theirs | {posts.id[0]: "a training post"}, posts)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "id,caption\na,one\na,two\n", "line 3: 'a' has a caption already"),
        ("a.csv", "id,caption\n,one\n", "line 2: there is no id"),
        ("a.csv", "key,caption\na,one\n", "one column id"),
        ("a.csv", "id,prediction\na,one\n", "no 'caption' column.*under the header id,caption"),
        ("a.csv", "id,caption\n", "There are 0 rows"),
        ("a.jsonl", '{"id": "a", "caption": ["one", "two"]}', "line 1: the caption is .*one text"),
        ("a.json", '[{"image_id": 1, "caption": null}]', "row 1: the caption is None"),
        ("a.json", '["one", "two"]', "not in the COCO result layout"),
        ("a.txt", "one", "not a run folder, or a file of captions"),
    ],
)
def test_a_bad_file_is_named(posts, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        ck.evaluate(tmp_path / name, posts)


def test_an_empty_caption_and_one_that_reads_as_a_missing_value_are_answers(theirs, posts, tmp_path):
    odd = dict(zip(theirs, ["", "NA", "null", "007", *theirs.values()]))
    as_table(odd).to_csv(tmp_path / "odd.csv", index=False)
    assert ck.evaluate(tmp_path / "odd.csv", posts).per_item.caption.to_dict() == odd


def test_coco_numbers_are_not_taken_for_row_numbers():
    posts = pd.DataFrame({"id": [1, 2], "image": ["000000000002.jpg", "000000000001.jpg"], "caption": ["two", "one"]})
    results = pd.DataFrame({"image_id": [1, 2], "caption": ["one", "two"]})
    assert ck.evaluate(results, posts.assign(split="test"), metrics="rouge_l").corpus == {"rouge_l": 1}


def test_styled_captions_score_against_their_own_style_or_the_facts(styled, tmp_path):
    run = ck.train(styled, "nn_image", out=tmp_path, profile="smoke")
    every_style = ck.evaluate(run, styled).per_item.caption
    assert every_style.index.tolist() == ck.items(styled).id.tolist()
    for options in ({"style": "positive"}, {"style": "positive", "references": "factual"}):
        wanted = ck.evaluate(run, styled, metrics="cider,style_accuracy", **options)
        for captions in (every_style, every_style[ck.items(styled, style="positive").id]):
            assert ck.evaluate(captions, styled, metrics="cider,style_accuracy", **options).per_item.equals(
                wanted.per_item
            )


def test_every_metric_is_the_same_for_a_run_a_file_and_score(posts, judge, tmp_path):
    posts = ck.prepare(posts, test_share=0.2)
    parrot = ck.train(posts, "repeat_last", out=tmp_path)
    theirs = {item.id: item.history[-1]["caption"] for item in ck.items(posts).itertuples()}
    ours = ck.evaluate(parrot, posts, metrics=EVERY, judge=judge)
    assert set(EVERY) <= set(ours.corpus) <= set(ours.per_item) and ours.corpus["copied"] == 1
    assert ours.table()[["value", "low", "high"]].notna().all(axis=None) and "note" not in ours.table()
    given = ck.evaluate(theirs, posts, metrics=EVERY, judge=judge)
    scored = ck.score(theirs, ours.per_item.references, EVERY, posts=posts, judge=judge)
    for other in (given, scored):
        pd.testing.assert_frame_equal(other.table(), ours.table())
    alone = ck.score(theirs, None, "image_rank", images=ours.per_item.image, judge=judge)
    assert alone.corpus == {"image_rank": ours.corpus["image_rank"]}
    with pytest.raises(ValueError, match="cider needs references"):
        ck.score(theirs, None, "image_rank,cider", images=ours.per_item.image, judge=judge)


def test_a_run_is_judged_on_all_that_it_learned_from_whatever_table_is_passed(parrot, posts):
    held_out = ck.prepare(posts).posts.query("split != 'train' and user == 'synthetic-01'")
    part, whole = (ck.evaluate(parrot, table, metrics="authorship").per_item for table in (held_out, posts))
    assert part.equals(whole.loc[part.index])


def test_an_unavailable_metric_keeps_its_row_and_says_why(theirs, posts):
    blind = posts.drop(columns="image")
    with pytest.warns(UserWarning, match="image_rank is unavailable: it looks at the photographs"):
        scores = ck.evaluate(theirs, blind, metrics="cider,image_rank")
    row = ck.compare({"a": scores, "b": scores}).iloc[-1]
    assert row.metric == "image_rank" and np.isnan(row.value) and row.note.startswith("unavailable: it looks")
    assert "unavailable" in repr(scores) and "unavailable" in scores._repr_html_()
    with pytest.raises(ValueError, match="image_rank is unavailable"):
        ck.evaluate(theirs, blind, metrics="image_rank")


def test_a_judge_that_cannot_be_had_stops_the_call_before_any_caption(parrot, posts, tmp_path, monkeypatch):
    monkeypatch.setattr(parrot.run.model, "caption", lambda *_: pytest.fail("it captioned first"))
    with pytest.raises((ValueError, OSError), match=tmp_path.name):
        ck.evaluate(parrot, posts, metrics="image_match", judge=tmp_path)


def test_a_score_by_the_model_that_chose_is_marked_wherever_it_is_shown(
    parrot, posts, posts_folder, judge, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(MODELS["repeat_last"], "chosen_by", lambda _: {f"{judge}/../{judge.name}"})
    scores = ck.evaluate(parrot, posts, metrics="cider,image_rank", judge=judge)
    assert scores.notes() == {"image_rank": MARK}
    assert MARK in repr(scores) and "chosen by the judge" in scores._repr_html_()
    assert not ck.evaluate(parrot, posts, metrics="image_rank", judge=tiny_clip(tmp_path / "other")).notes()
    run, table = str(parrot.run.folder.path), str(posts_folder / "posts.csv")
    flags = ["--metrics", "image_rank", "--judge", str(judge)]
    assert main(["evaluate", run, table, *flags]) == 0 and MARK in capsys.readouterr().out
    for name in ("t.tex", "t.md", "t.csv"):
        assert main(["compare", run, "--posts", table, "--out", str(tmp_path / name), *flags]) == 0
        assert "chosen by the judge" in (tmp_path / name).read_text() and MARK in capsys.readouterr().out
    assert main(["table", str(tmp_path / "t.csv")]) == 0 and "chosen by the judge" in capsys.readouterr().out


def test_the_commands_go_from_items_to_a_table_on_the_first_runs_split(posts, posts_folder, tmp_path, capsys):
    table = str(posts_folder / "posts.csv")
    run = ck.train(posts, "repeat_last", out=tmp_path / "wide", test_share=0.3)
    command = ["items", table, "--set", "test_share=0.3", "--out", str(tmp_path / "items.jsonl")]
    assert main(command) == 0 and main(command) == 1
    items = [json.loads(line) for line in (tmp_path / "items.jsonl").read_text(encoding="utf-8").splitlines()]
    assert pd.Timestamp(items[0]["history"][0]["time"]) == posts.time[0] and items[0]["image"] == posts.image[14]
    path = tmp_path / "theirs.csv"
    as_table({item["id"]: item["history"][-2]["caption"] for item in items}).to_csv(path, index=False)
    wanted = {"wide": ck.evaluate(run, posts), "theirs": ck.evaluate(path, posts, test_share=0.3)}

    assert main(["evaluate", str(path), table]) == 1 and "32 unknown" in capsys.readouterr().err
    assert main(["evaluate", str(path), table, "--set", "test_share=0.3", "--metrics", "cider,copied"]) == 0
    assert str(round(wanted["theirs"].corpus["cider"], 4)) in capsys.readouterr().out

    ck.items(posts)[["id"]].assign(caption="a").to_csv(tmp_path / "narrow.csv", index=False)
    assert main(["compare", str(tmp_path / "wide"), str(tmp_path / "narrow.csv"), "--posts", table]) == 1
    assert re.search("32 missing.*data settings: --set test_share=0.3", capsys.readouterr().err)

    copy = shutil.copy(path, tmp_path / "again.csv")
    systems = [str(tmp_path / "wide"), str(path), f"twice={path},{copy}"]
    assert main(["compare", *systems, "--posts", table, "--holm", "--out", str(tmp_path / "table.csv")]) == 0
    written = read_results(tmp_path / "table.csv")
    expected = ck.compare(wanted | {"twice": [wanted["theirs"]] * 2}, holm=True)
    assert written.system.tolist() == expected.system.tolist()
    for name in ("value", "low", "difference_high", "p_holm", "seeds"):
        np.testing.assert_allclose(written[name].astype(float), expected[name].astype(float), rtol=1e-5)

    assert main(["rate", *systems[:2], "--posts", table, "--count", "3", "--out", str(tmp_path / "rate.html")]) == 0
    page = (tmp_path / "rate.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == 3 and "theirs" not in page


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(api_examples("Anybody's system"), namespace := {})
    copied = namespace["table"].query("metric == 'copied'")
    assert copied.value.tolist() == [1, 1] and copied.p_holm.iloc[1] == 1


OWN_MODEL = """
import captionkit as ck
class Hello(ck.Model):
    reads = ck.Model.Reads()
    def caption(self, examples, decoding):
        return [["hello from outside"]] * len(examples)
"""


@pytest.mark.parametrize("line", ["caption run a.jpg", "evaluate run {posts}", "compare run --posts {posts}"])
def test_a_run_of_a_users_own_class_opens_with_the_model_flag(line, posts, posts_folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_models.py").write_text(OWN_MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    ck.train(posts, "my_models:Hello", out="run")
    del MODELS["Hello"], sys.modules["my_models"]
    command = [word.format(posts=posts_folder / "posts.csv") for word in line.split()]
    assert main(command) == 1 and "--model my_models:Hello" in capsys.readouterr().err
    assert main([*command, "--model", "my_models:Hello"]) == 0
    del MODELS["Hello"], sys.modules["my_models"]
