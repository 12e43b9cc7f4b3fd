"""The metrics that read a caption beside its author's posts."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from captionkit.data.posts import as_posts
from captionkit.metrics.authorship import authorship
from captionkit.metrics.context import Context
from captionkit.metrics.detection import detectable
from captionkit.metrics.form import form_features
from captionkit.metrics.invention import copied, invented
from captionkit.metrics.mentions import MentionFinder
from captionkit.metrics.result import Unavailable
from captionkit.metrics.scores import score
from captionkit.metrics.style import StyleClassifier, style_accuracy
from captionkit.study.datasets import Dataset, fewer_images
from captionkit.study.people import people_scores

SUBJECTS = "harbour market bridge garden station river kitchen forest tower meadow".split()


def chatty(count, seed):
    "Captions by one made-up author, who varies their length, case and endings."
    rng = np.random.default_rng(seed)
    openings = ["", "What a", "Back at the", "I could live by this", "so, the", "Look at that", "My"]
    middles = ["", "", "again", "in the rain", "with Ana", "(at last)", "and it isn't even 9am"]
    endings = ["", "", "!", ".", " 😊", "…", "?!"]
    phrases = (" ".join(rng.choice(each) for each in (openings, SUBJECTS, middles)).split() for _ in range(count))
    return [" ".join(words) + rng.choice(endings) for words in phrases]


def paired(captions, references):
    lists = [[each] if isinstance(each, str) else list(each) for each in references]
    return Context(pd.DataFrame({"caption": captions, "references": lists}, [f"p{row}" for row in range(len(lists))]))


def total(metric, context):
    return metric(context)[metric.__name__].total()


def last_post(caption, rows, references=None):
    "The context that scores `caption` for the last of `rows`."
    posts = as_posts(pd.DataFrame(rows))
    item = posts.tail(1).set_index("id")
    return Context(item.assign(caption=caption, references=[references or item.caption.tolist()]), posts)


# Mentions

FIND = MentionFinder(
    ["A wet day in Porto", "our flat in Long Lane", "Off to the Market today", "the market", "a market", "Quiet Dawn"]
    + ["Sunrise was early. Breakfast too", "a cake for Zoë"]
)


@pytest.mark.parametrize(
    "caption, expected",
    [
        ("rain in porto", ["porto"]),
        ("Porto at dawn", ["Porto"]),
        ("zoe's cake", ["zoe's"]),
        ("A Quiet Dawn in Porto", ["Porto"]),
        ("Sunset Over the Old Harbour", []),
        ("A VERY QUIET HARBOUR", []),
        ("quiet dawn at the market with sunrise and breakfast", []),
        ("Boats at rest. Nobody about! Lovely 😊 Calm too", []),
        ("Well, I think I'm lost :D", []),
        ("a long walk down the lane", []),
        ("back in long lane", ["long lane"]),
        ("Boats moored at Vila Nova, with Dr. Silva", ["Vila Nova", "Dr", "Silva"]),
        ("two dogs, 3 cats and a B-25 #1940s #Porto", ["3", "B-25"]),
        ("by @Ana, see HTTPS://a.example/x or www.example.pt.", ["@Ana", "HTTPS://a.example/x", "www.example.pt"]),
        ("東京の夜 2024", ["2024"]),
        ("Мы гуляем по Москве", ["Москве"]),
        ("", []),
    ],
)
def test_mentions(caption, expected):
    found = FIND(caption)
    assert [mention.text for mention in found] == expected
    assert [caption[mention.start : mention.end] for mention in found] == expected


def test_mentions_have_their_kinds():
    kinds = [mention.kind for mention in FIND("porto 28 @ana example.org/28")]
    assert kinds == ["name", "number", "handle", "link"]


# invented


def trip(gap="3h", **last):
    "Ann names Leeds in 2 of 40 training posts and Porto in 1, and Faro `gap` before the post that is scored."
    old = ["rain in Leeds", "snow in Leeds", "a week in Porto", *["a quiet day"] * 37]
    days = pd.date_range("2025-01-01", periods=40)
    rows = [{"user": "ann", "time": day, "caption": text, "split": "train"} for day, text in zip(days, old)]
    now = pd.Timestamp("2026-06-01 12:00")
    return rows + [
        {"user": "bob", "time": now - pd.Timedelta("1h"), "caption": "off to Oslo, then Faro", "split": "train"},
        {"user": "ann", "time": now - pd.Timedelta(gap), "caption": "landed in Faro", "split": "val"},
        {"user": "ann", "time": now + pd.Timedelta("1h"), "caption": "on to Tavira", "split": "val"},
        {"user": "ann", "time": now, "caption": "Lunch with @rui at Évora's No. 1,200", "split": "val"} | last,
    ]


@pytest.mark.parametrize(
    "caption, changes, expected",
    [
        ("lunch", {}, 0),
        ("lunch in Evora at 1200 with @user", {}, 0),
        ("lunch with @ana", {}, 1),
        ("lunch with @user", {"caption": "Lunch"}, 1),
        ("lunch at 12", {}, 1),
        ("lunch, see example.org", {}, 1),
        ("lunch in leeds", {}, 0),  # a habit, at exactly 5%
        ("lunch in porto", {}, 1),
        ("lunch in porto", {"hint": "Porto"}, 0),
        ("lunch in oslo", {}, 1),  # somebody else's habit, and their occasion
        ("lunch in faro", {}, 0),
        ("lunch in faro", {"gap": "6h"}, 0),
        ("lunch in faro", {"gap": "7h"}, 1),
        ("lunch in Tavira", {}, 1),  # a later post
        ("lunch in Faro Beach", {}, 1),
    ],
)
def test_what_supports_a_mention(caption, changes, expected):
    assert total(invented, last_post(caption, trip(**changes))) == expected


@pytest.mark.parametrize("time, since, expected", [("1942-05-01", 3, 0), ("1942-05-01", 4, 1), (None, 1, 1)])
def test_a_month_is_no_occasion_and_an_undated_table_has_none(time, since, expected):
    captions = ["a mill"] * 5 + ["a mill in Etna"] + ["a yard"] * since
    rows = pd.DataFrame({"user": "ann", "caption": captions, "split": ["train"] * 5 + ["val"] * (since + 1)})
    assert total(invented, last_post("a yard in Etna", rows.assign(time=time) if time else rows)) == expected


def test_posts_without_users_are_one_authors_and_an_item_without_references_is_left_out():
    posts = as_posts(pd.DataFrame({"caption": ["a dog in Leeds", "a cat"], "split": "train"}))
    items = paired(["a dog in leeds", "a dog in York", "a dog in York"], ["a dog", "a dog", []]).items
    np.testing.assert_equal(invented(Context(items, posts))["invented"].per_item(), [0, 1, np.nan])


# copied


@pytest.mark.parametrize(
    "caption, expected",
    [
        ("OFF TO OSLO then faro!", 1),
        ("landed in Faro", 1),
        ("landed in", 0),
        ("on to Tavira", 0),
        ("Lunch", 0),
        ("", 0),
    ],
)
def test_a_copy_is_of_training_or_of_the_past(caption, expected):
    assert total(copied, last_post(caption, trip(caption="Lunch"))) == expected


# authorship


def two_authors(ann, bob):
    "Each writes about five subjects of their own, in the manner given."
    rows = [("ann", ann.format(each)) for each in SUBJECTS[:5]] + [("bob", bob.format(each)) for each in SUBJECTS[5:]]
    posts = pd.DataFrame(rows, columns=["user", "caption"])
    return Context(posts.assign(references=[[text] for text in posts.caption]), as_posts(posts.assign(split="train")))


@pytest.mark.parametrize("bob, by_form", [("a {}", 0.5), ("My {}!", 1)])
def test_masking_leaves_the_manner_and_takes_the_subject(bob, by_form):
    measures = authorship(two_authors("a {}", bob))
    assert (measures["authorship"].total(), measures["authorship_masked"].total()) == (1, by_form)


def test_authorship_scores_the_captions_and_the_references_apart():
    context = two_authors("a {}", "My {}!")
    items = paired(["My tower!", "", "a bridge"], [["a bridge", "My river!"], [], "a bridge"]).items
    measures = authorship(Context(items.assign(user=["ann", "ann", "stranger"]), context.posts))
    np.testing.assert_equal(measures["authorship"].per_item(), [0, 0, np.nan])
    np.testing.assert_equal(measures["authorship_true"].per_item(), [0.5, np.nan, np.nan])
    bare = Context(items.assign(user="ann", references=[[], [], []]), context.posts)
    assert list(authorship(bare)) == ["authorship", "authorship_masked"]


def test_many_authors_are_judged_in_line_ups_and_the_score_says_so(monkeypatch):
    monkeypatch.setattr("captionkit.metrics.authorship.LINE_UP", 4)
    posts = pd.DataFrame({"user": SUBJECTS, "caption": SUBJECTS, "split": "train"})
    measure = authorship(Context(posts.assign(references=[[]] * 10), as_posts(posts)))["authorship"]
    assert measure.per_item().tolist() == [1] * 10 and "at most 4 of the 10 authors" in measure.note


# detectable


@pytest.mark.slow
@pytest.mark.parametrize("count, references, spread", [(30, 1, 0.2), (30, 5, 0.2), (200, 1, 0.08)])
def test_true_captions_cannot_be_told_from_other_true_captions(count, references, spread):
    draws = [np.reshape(chatty(count * (1 + references), seed), (count, -1)).tolist() for seed in range(3)]
    scores = [total(detectable, paired([row[0] for row in rows], [row[1:] for row in rows])) for rows in draws]
    assert scores == pytest.approx([0.5] * 3, abs=spread)
    assert np.mean(scores) == pytest.approx(0.5, abs=spread / 2)


@pytest.mark.parametrize("shift", [0, 1], ids=["identical", "the post before"])
def test_the_references_themselves_score_a_half(shift):
    true = chatty(30, 0)
    assert total(detectable, paired(np.roll(true, shift).tolist(), true)) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("bland", ["The {} is beautiful.", "What a view!"])
def test_bland_captions_are_caught(bland):
    true = ["What a view!", *chatty(29, 0)]
    assert total(detectable, paired([bland.format(each) for each in SUBJECTS * 3], true)) > 0.8


def test_form_ignores_the_subject_and_sees_the_rest():
    assert form_features("What a harbour!") == form_features("What a kitchen!")
    variants = ["What a pier!", "what a pier!", "What a Pier!", "What a pier.", "What a pier 😊!", "What my pier!"]
    assert len({frozenset(form_features(each).items()) for each in variants}) == len(variants)


def test_detectable_leaves_out_items_without_references_and_bears_empty_captions():
    values = detectable(paired([""] * 21, [*chatty(20, 0), []]))["detectable"].per_item()
    assert np.isnan(values).tolist() == [False] * 20 + [True] and np.nanmean(values) > 0.9


# style_accuracy

ENDINGS = {"factual": "outside", "romantic": "full of love", "humorous": "like a clown"}
STYLED = pd.DataFrame(
    [(f"a {each} {ending}", style, "train") for style, ending in ENDINGS.items() for each in SUBJECTS],
    columns=["caption", "style", "split"],
)


def test_a_caption_is_judged_by_the_style_that_was_asked_for():
    items = pd.DataFrame([(f"a dog {end}", style) for style in ENDINGS for end in ENDINGS.values()])
    right = style_accuracy(Context(items.set_axis(["caption", "style"], axis=1), STYLED))["style_accuracy"].per_item()
    assert right.reshape(3, 3)[0].tolist() == [1, 0, 0]
    assert right.reshape(3, 3)[:, 0].tolist() == [1, 0, 0]
    assert right.reshape(3, 3).diagonal().tolist() == [1, 1, 1]


def test_the_style_classifier_is_fitted_to_convergence():
    rng = np.random.default_rng(0)
    styled = rng.random(3000) < 0.2
    captions = [" ".join(f"w{rank + (own and rank > 3)}" for rank in rng.zipf(1.5, 8) % 300) for own in styled]
    train = pd.DataFrame({"caption": captions, "style": np.where(styled, "romantic", "factual")})
    model = StyleClassifier(train, "romantic").model
    exact = clone(model).set_params(logisticregression__solver="newton-cg", logisticregression__tol=1e-11)
    assert np.abs(model.predict_proba(captions) - exact.fit(captions, styled).predict_proba(captions)).max() < 1e-3


# All of them

ITEMS = paired(["a dog"] * 3, ["a cat"] * 3).items
BARE = ITEMS.assign(references=[[], [], []])
ALONE = as_posts(pd.DataFrame({"user": "ann", "caption": ["sun", "rain"], "split": "train"}))


@pytest.mark.parametrize(
    "metric, items, posts, reason",
    [
        (invented, ITEMS, None, "needs training posts"),
        (invented, BARE, ALONE, "as references"),
        (copied, ITEMS, ALONE.assign(split="val"), "needs training posts"),
        (authorship, ITEMS, ALONE, "have one author"),
        (authorship, ITEMS, STYLED, "no user column"),
        (authorship, ITEMS, ALONE.assign(user=["ann", "bob"]), "no scored item is by an author"),
        (detectable, BARE, None, "as references"),
        (detectable, ITEMS, None, "needs 20 items .* not 3"),
        (style_accuracy, ITEMS, STYLED, "no style was asked for"),
        (style_accuracy, ITEMS.assign(style="sad"), STYLED, "no sad captions"),
        (style_accuracy, ITEMS.assign(style="romantic"), STYLED[10:], "no factual captions"),
        (style_accuracy, ITEMS.assign(style="factual"), ALONE, "all factual"),
    ],
)
def test_a_metric_says_why_it_is_unavailable(metric, items, posts, reason):
    with pytest.raises(Unavailable, match=reason):
        metric(Context(items, posts))


@pytest.mark.parametrize("metric", [invented, copied, authorship, detectable, style_accuracy])
def test_the_order_of_the_items_changes_nothing(metric):
    posts = pd.DataFrame(
        {"caption": chatty(64, 1), "user": ["ann", "bob"] * 32, "split": ["train"] * 40 + ["val"] * 24}
    )
    posts = as_posts(posts.assign(style=["factual", "factual", "romantic", "romantic"] * 16))
    items = posts[40:].set_index("id")
    captions = [*chatty(21, 2), posts.caption[0], "a day in Porto", "tram 28"]
    items = items.assign(references=[[text] for text in items.caption], caption=captions)
    order = np.random.default_rng(0).permutation(24)
    first, second = (metric(Context(each, posts)) for each in (items, items.iloc[order]))
    assert len(set(first[metric.__name__].per_item())) > 1
    for name, measure in first.items():
        np.testing.assert_array_equal(measure.per_item()[order], second[name].per_item())


@pytest.mark.slow
def test_importing_them_loads_neither_torch_nor_scikit_learn():
    modules = ", ".join(f"captionkit.metrics.{name}" for name in "invention authorship detection style".split())
    code = f"import sys, {modules}; print(sorted({{'torch', 'sklearn'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


# The study


def test_a_part_of_a_data_set_is_the_same_in_any_order_and_has_no_test_image():
    splits = np.repeat(["train", "val", "test"], 20)
    posts = pd.DataFrame({"image": [f"{row // 2}.jpg" for row in range(60)], "split": splits})
    parts = [fewer_images(Dataset("mine", each), train=3, val=0).posts for each in (posts, posts[::-1])]
    assert parts[0].split.value_counts().to_dict() == {"train": 6, "val": 20}
    assert set(parts[0].image) == set(parts[1].image)


def test_the_true_captions_are_never_their_own_references():
    posts = pd.DataFrame({"user": "ann", "caption": chatty(20, 0) + [f"The {each} is nice." for each in SUBJECTS * 2]})
    posts = as_posts(posts.assign(id=list(map(str, range(40))), split=np.repeat(["train", "val"], 20)))
    true = posts[20:].set_index("id").caption
    metrics = ["cider", "invented", "copied", "detectable"]
    scores = people_scores(score(true, true, metrics, posts=posts), posts, metrics)
    assert list(scores.corpus) == ["copied", "detectable", "detectable_words"]
    assert scores.corpus["detectable"] > 0.9  # this author has changed; against themselves it would be 0.5
