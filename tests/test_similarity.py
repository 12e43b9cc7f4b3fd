import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

import captionkit as ck

CAPTION = st.lists(st.sampled_from(["sun", "rain", "#mood", "🌅", "да"]), max_size=4).map(" ".join)


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 4), CAPTION), max_size=20))
def test_it_equals_the_mean_over_all_pairs(rows):
    rows = [("a", 3, "sun"), ("b", 1, "sun rain"), ("a", 2, "rain"), *rows]
    users, days, captions = map(np.array, zip(*rows))
    vectors = TfidfVectorizer(analyzer=str.split).fit_transform(captions).toarray()
    cosine = vectors @ vectors.T
    own = [sorted(np.flatnonzero(users == user), key=lambda row: days[row]) for user in set(users)]
    intra = [np.mean([cosine[i, j] for i in mine for j in mine if i != j]) for mine in own if len(mine) > 1]
    inter = [np.delete(cosine[mine], mine, axis=1).mean() for mine in own]
    by_interval = {
        d: np.mean([cosine[mine[d:], mine[:-d]].mean() for mine in own if len(mine) > d])
        for d in range(1, max(map(len, own)))
    }
    sim = ck.similarity(pd.DataFrame({"user": users, "time": [f"2026-01-0{day}" for day in days], "caption": captions}))
    assert (sim.intra, sim.inter) == pytest.approx((np.mean(intra), np.mean(inter)))
    assert sim.by_interval.to_dict() == pytest.approx(by_interval)
    assert (sim.summary["posts"], sim.summary["users"], sim.summary["vocabulary"]) == (
        len(rows),
        len(own),
        vectors.shape[1],
    )


def test_one_user_has_no_similarity_between_users():
    sim = ck.similarity(pd.DataFrame({"user": "a", "caption": ["sun", "sun"]}))
    assert sim.intra == pytest.approx(1) and np.isnan(sim.inter)


def test_it_needs_users():
    with pytest.raises(ValueError, match="user column"):
        ck.similarity(pd.DataFrame({"caption": ["sun", "rain"]}))
