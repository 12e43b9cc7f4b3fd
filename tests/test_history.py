import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import captionkit as ck
from captionkit.data.batches import Batcher, forget
from captionkit.data.examples import split_examples
from captionkit.data.posts import as_posts
from captionkit.data.text import Vocabulary

ROWS = st.lists(
    st.tuples(st.sampled_from("abc"), st.integers(0, 4), st.sampled_from(["train", "val", "test"])),
    min_size=1,
    max_size=25,
)
RANK = {"train": 0, "val": 1, "test": 2}


def table(rows):
    users, hours, splits = zip(*rows)
    times = pd.Timestamp("1941-11-01") + pd.to_timedelta(hours, unit="h")
    return as_posts(
        pd.DataFrame({"user": users, "time": times, "split": splits, "caption": [f"w{n}" for n in range(len(rows))]})
    )


@given(ROWS, st.integers(1, 4), st.booleans())
def test_a_batchs_history_is_exactly_the_users_latest_earlier_posts(rows, count, timed):
    rows = rows if timed else [(user, 0, split) for user, _, split in rows]
    posts = table(rows) if timed else table(rows).drop(columns="time")
    vocabulary = Vocabulary.fit(posts.caption)
    for split in posts.split.unique():
        examples = split_examples(posts, split)
        history = Batcher(examples, vocabulary.encode, [], count)(np.arange(len(examples))).history
        for example, caption in enumerate(examples.posts.caption):
            n = int(caption[1:])
            user, hour, _ = rows[n]
            earlier = [
                (h, m)
                for m, (u, h, s) in enumerate(rows)
                if u == user and (h, m) < (hour, n) and RANK[s] <= RANK[split]
            ]
            expected = [(word, (hour - h) * 3600) for h, m in sorted(earlier)[-count:] for word in (f"w{m}", "[SEP]")]
            mine = history.layout.row == example
            assert (
                list(zip([vocabulary.tokens[w] for w in history.words[mine]], history.ages[mine].tolist())) == expected
            )
            assert history.layout.position[mine].tolist() == list(range(len(expected)))


def test_history_dropout_loses_only_the_oldest_posts():
    torch.manual_seed(0)
    kept = forget(np.tile(np.arange(5), (4000, 1)), 0.3)
    assert {tuple(row) for row in kept} == {(-1,) * lost + tuple(range(lost, 5)) for lost in range(6)}
    assert (kept[:, 0] == -1).mean() == pytest.approx(0.3, abs=0.03)


@pytest.fixture(scope="module")
def diary():
    times = ["2026-01-01"] * 3 + ["2026-02-01"] * 3
    words = ["one", "two", "three", "four", "five", "six"]
    ann = pd.DataFrame({"user": "ann", "time": times, "caption": words, "image": [f"{w}.jpg" for w in words]})
    return as_posts(pd.concat([ann, ann.assign(user="bo", caption=ann.caption + " b")]))


@pytest.fixture(scope="module")
def parrot(diary, tmp_path_factory):
    return ck.train(diary, "repeat_last", out=tmp_path_factory.mktemp("parrot"))


def test_the_default_history_is_training_posts_up_to_the_time(parrot):
    assert parrot.caption("x.jpg", user="ann") == "five"
    assert parrot.caption("x.jpg", user="ann", time="2026-01-01") == "three"
    assert parrot.caption("x.jpg", user="bo", time="2026-02-01 00:30+01:00") == "three b"
    assert (
        parrot.caption("x.jpg", user="bo", time="2025-01-01") == parrot.caption("x.jpg", user="bo", history=[]) == "one"
    )


def test_a_row_never_sees_itself_or_a_later_row_of_its_time(parrot, diary):
    expected = ["one", "one", "two", "three", "four", "five", "one", "one b", "two b", "three b", "four b", "five b"]
    assert parrot.caption(diary) == expected
    assert parrot.caption(diary, history=diary) == expected
    assert parrot.caption(diary.drop(columns="caption")) == expected
    assert parrot.caption(diary[::-1]) == expected[::-1]
    assert parrot.caption(diary.iloc[[2, 2]]) == ["two", "two"]


def test_a_given_history_is_sorted_and_cut_at_the_time(parrot):
    history = [{"caption": "late", "time": "2026-06-03"}, {"caption": "early", "time": "2026-06-01"}]
    assert parrot.caption("x.jpg", history=history) == "late"
    assert parrot.caption("x.jpg", user="ann", history=history, time="2026-06-02") == "early"
    assert parrot.caption("x.jpg", history=[{"caption": "a"}, {"caption": "b"}], time="2026-06-02") == "b"


def test_a_history_of_several_users_gives_each_their_own(parrot, diary):
    assert parrot.caption("x.jpg", user="ann", history=diary) == "six"
    assert parrot.caption("x.jpg", user="newcomer", history=diary[diary.user == "bo"]) == "six b"
    with pytest.raises(ValueError, match="user="):
        parrot.caption("x.jpg", history=diary)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"history": "hello"}, "list of dicts"),
        ({"history": [{"text": "hello"}]}, "'text'"),
        ({"history": [{"caption": "a", "time": "2026-01-01"}, {"caption": "b"}]}, "'b' has no time"),
        ({"time": "soon"}, "'soon' is not a time"),
        ({"user": ["ann", "bo"]}, "one value"),
    ],
)
def test_a_bad_request_says_what_is_wrong(parrot, options, message):
    with pytest.raises(ValueError, match=message):
        parrot.caption("x.jpg", **options)
