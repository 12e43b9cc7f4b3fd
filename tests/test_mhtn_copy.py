"""The pointer: it writes words that it was never trained on, as their author typed them."""

import numpy as np
import pandas as pd
import pytest
import torch

import captionkit as ck
from captionkit.core.settings import DecodeSettings
from captionkit.data.examples import split_examples
from captionkit.engine.consensus import by_consensus
from captionkit.engine.decoding import decode, repeated
from captionkit.models.personal.spelling import spelled
from captionkit.runs.evaluation import run_task

NEW = [
    {"caption": "Morning in Lima!", "time": "2030-01-01 09:00"},
    {"caption": "Morning in Zürich!", "time": "2030-02-01 09:00"},
]


@pytest.fixture(scope="module")
def travellers(tmp_path_factory):
    "Each week has a town that no other week has."
    folder, rng = tmp_path_factory.mktemp("travellers"), np.random.default_rng(0)
    rows = [
        (user, pd.Timestamp("2026-01-01") + pd.Timedelta(weeks=week, hours=hour), part, f"{name} in {town}!")
        for user in ("ann", "bo")
        for week in range(40)
        for town in ["".join(rng.choice(list("abcdefgh"), 7)).title()]
        for hour, (part, name) in enumerate(rng.permutation([("am", "Morning"), ("noon", "Lunch"), ("pm", "Evening")]))
    ]
    posts = pd.DataFrame(rows, columns=["user", "time", "image", "caption"])
    np.savez(folder / "features.npz", ids=["am", "noon", "pm"], features=np.eye(3))
    recipe = {"profile": "smoke", "features": folder / "features.npz", "epochs": 10, "min_count": 10, "dropout": 0}
    recipe |= {"embeddings": "scaled"}
    ck.train(posts, "mhtn_copy", out=folder / "run", history=3, similar=1, history_dropout=0.5, **recipe)
    return ck.load(folder / "run", features=folder / "features.npz"), posts


@pytest.mark.parametrize("decoding", [{}, {"consensus": 0}, {"beam": 3}, {"sample": True, "temperature": 0.1}], ids=str)
def test_a_new_user_gets_their_own_town_as_they_typed_it(travellers, decoding):
    captioner, _ = travellers
    assert captioner.caption("noon", history=NEW, time="2030-02-01 10:00", **decoding) == "Lunch in Zürich!"


def test_explain_names_the_post_that_a_word_came_from(travellers):
    table = travellers[0].explain("noon", history=NEW, time="2030-02-01 10:00").set_index("word")
    assert table.copied["zürich"] == pytest.approx(1) and table.post["zürich"] == "Morning in Zürich!"
    assert table.age["zürich"] == pd.Timedelta(hours=1) and table.copied["lunch"] == 0 and pd.isna(table.post["lunch"])


def test_suggestions_differ_and_begin_with_the_caption(travellers):
    about = {"history": NEW, "time": "2030-02-01 10:00", "temperature": 3}
    suggestions = travellers[0].suggest("noon", n=3, **about)
    assert len(set(suggestions)) == 3 and suggestions[0] == travellers[0].caption("noon", **about)


def test_the_chances_of_the_next_word_sum_to_one_and_give_the_loss(travellers):
    captioner, posts = travellers
    model = captioner.run.model
    ((_, batch),) = model.batches(split_examples(ck.prepare(posts).posts, "test", captioner.run.source))
    logits, targets = model.network.logits(batch), batch.captions.targets
    assert (targets >= len(model.vocabulary)).any()
    torch.testing.assert_close(logits.exp().sum(1), logits.new_ones(len(logits)))
    torch.testing.assert_close(model.network.loss(batch), torch.nn.functional.nll_loss(logits, targets, ignore_index=1))


def test_samples_that_share_a_history_are_those_that_each_have_a_copy(travellers):
    captioner, posts = travellers
    model = captioner.run.model
    examples = run_task(captioner.run, posts, "test", None).items()
    _, batch = next(model.batches(examples.without_captions(), 6))
    state, settings = model.network.encode(batch), DecodeSettings(sample=True, temperature=2, max_length=8)
    uniform = torch.rand(6 * 5, 8, generator=torch.Generator().manual_seed(0))
    step, copies = model.network.copies(state, 5)
    shared = decode(step, copies, settings, uniform)
    assert len({len(caption) for (caption,) in shared}) > 1 and "keys" not in copies
    assert shared == decode(model.network.step, repeated(state, 5), settings, uniform)


def test_scores_say_when_consensus_chose_the_captions(travellers):
    assert "consensus of 32" in repr(ck.evaluate(*travellers, metrics=["cider"]))
    assert "consensus" not in repr(ck.evaluate(*travellers, metrics=["cider"], beam=2))


def test_consensus_takes_what_most_samples_share_over_the_searchs_caption():
    samples = [[20, 21, 22], [20, 21, 23], [20, 21, 22, 24], [40, 41]]
    assert by_consensus([[30, 31]], samples)[0] == [20, 21, 22]
    assert by_consensus([[30, 31]], [[40], [41]])[0] == [30, 31]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("boats at the fsa camp robstown tex", "Boats at the FSA camp, Robstown, Tex."),
        ("boys at the fsa camp robstown tex", "Boys at the FSA camp, Robstown, Tex."),
        ("camp robstown tex", "Camp, Robstown, Tex."),
    ],
)
def test_copied_words_keep_their_case_and_punctuation(words, expected):
    assert spelled(words.split(), ["Boys at the FSA camp, Robstown, Tex."], {}) == expected
