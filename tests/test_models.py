"""What every registered model must do. A new model joins these tests by registering."""

import shutil

import pytest

import captionkit as ck
from captionkit.models.interface import MODELS

BUILT_IN = sorted(name for name, cls in MODELS.items() if cls.__module__.startswith("captionkit."))


@pytest.fixture(scope="module", params=BUILT_IN)
def run(request, posts, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    return ck.train(posts, request.param, out=out, profile="smoke", epochs=6, device="cpu"), out


@pytest.mark.parametrize("decoding", [{}, {"beam": 3}, {"sample": True, "seed": 1}], ids=str)
def test_a_caption_does_not_depend_on_its_batch(run, posts, decoding):
    captioner, rows = run[0], posts.iloc[[0, 1, 19, 45, 83, 159]]
    together = captioner.caption(rows, **decoding)
    assert together == [captioner.caption(rows[n : n + 1], **decoding)[0] for n in range(len(rows))]
    assert all(caption and "[" not in caption for caption in together)


def test_the_folder_copied_alone_captions_afresh_as_evaluation_did(run, posts, tmp_path):
    captioner, out = run
    item = ck.evaluate(captioner, posts).per_item.reset_index().iloc[-1]
    copy = ck.load(shutil.copytree(out, tmp_path / "copy"), cache=tmp_path / "empty", device="cpu")
    image = shutil.copyfile(item.image, tmp_path / "new.png")
    history = posts[(posts.user == item.user) & (posts.time < item.time)]
    assert copy.caption(image, user=item.user, time=item.time, history=history) == item.caption


def test_a_new_user_and_a_user_without_history_get_captions(run, posts):
    captioner, image = run[0], posts.image[0]
    assert captioner.caption(image)
    assert captioner.caption(image, user="synthetic-01", history=[])
    assert captioner.caption(image, user="newcomer", history=[{"caption": "words never seen 東京"}])
    assert captioner.caption([]) == []


def test_test_posts_reach_nothing_that_is_learned(run, posts, tmp_path):
    captioner, out = run
    prepared = ck.prepare(posts).posts
    test = prepared.split == "test"
    prepared.loc[test, "caption"] += " zebra"
    prepared.loc[test, "image"] = posts.image[0]
    ck.train(prepared, captioner._model.name, out=tmp_path, profile="smoke", epochs=6, device="cpu")
    files = list((out / "model").iterdir())
    assert files and all(file.read_bytes() == (tmp_path / "model" / file.name).read_bytes() for file in files)
