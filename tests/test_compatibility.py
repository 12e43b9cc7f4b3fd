"""What a release stored must open in every later one.

`fixtures/` holds what captionkit once wrote, from synthetic posts. Never edit or remake one. For a new model, run
this file as a script: it adds the runs that are missing.
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from conftest import BUILT_IN, MODELS
from servers import mock_server

import captionkit as ck
from captionkit.data.examples import split_examples
from captionkit.data.features import CachedFeatures
from captionkit.data.synthetic import synthetic_styled
from captionkit.data.writing import write_table
from captionkit.engine.validation import held_out_loss
from captionkit.models.vlm.collator import Collator

FIXTURES = Path(__file__).parent / "fixtures/format1"
MODEL_OF = {name: name for name in BUILT_IN} | {"voice_personal": "voice"}
RECIPE = {"profile": "smoke", "width": 8, "filters": 2, "epochs": 30, "batch_size": 8, "patience": 30, "device": "cpu"}
FEATURES = FIXTURES / "features.npz"


def features_for(name):
    return None if MODELS[MODEL_OF[name]].needs_pixels else FEATURES


def table_for(name):
    if not features_for(name):
        return ck.read_posts(FIXTURES / "posts.csv").head(20).assign(image="drawing.png")
    return ck.read_posts(FIXTURES / ("styled.csv" if name in MODELS and MODELS[name].reads.style else "posts.csv"))


def train(name, out, **changes):
    own = {
        key: value
        for key, value in RECIPE.items()
        if key not in ("width", "filters") or key in MODELS[MODEL_OF[name]].Settings.names()
    }
    return ck.train(table_for(name), MODEL_OF[name], out=out, features=features_for(name), **own | changes)


def captions_of(name):
    captioner, posts = ck.load(FIXTURES / name, features=features_for(name), device="cpu"), table_for(name)
    with contextlib.chdir(FIXTURES):
        test = ck.evaluate(captioner, posts).per_item.caption.tolist()
        return {"captions": captioner.caption(posts[::9]), "test": test}


@pytest.mark.parametrize("name", [name for name in MODEL_OF if name != "vlm"])
def test_a_stored_run_gives_the_captions_that_it_gave(name):
    assert captions_of(name) == json.loads((FIXTURES / f"{name}.json").read_bytes())


def test_a_stored_vlm_has_the_validation_loss_that_it_had():
    "How it samples may change between releases, and what it has learned may not."
    captioner = ck.load(FIXTURES / "vlm", device="cpu")
    model, losses = captioner.run.model, captioner.losses
    collator = Collator(model.chat_model, model.authors, model.entities(), model.settings.model, 0)
    with contextlib.chdir(FIXTURES):
        val = split_examples(ck.prepare(table_for("vlm")).posts, "val", captioner.run.source)
        assert held_out_loss(val, collator.held_out) == pytest.approx(losses.val_loss[losses.kept].item(), rel=1e-4)
    assert all(captions_of("vlm")["test"])


def test_a_voice_of_model_format_2_gives_the_captions_that_it_gave():
    folder = FIXTURES.with_name("format2")
    assert json.loads((folder / "voice/model/model.json").read_bytes())["format_version"] == 2
    captions = ck.load(folder / "voice", features=FEATURES).caption(table_for("voice_personal")[::9])
    assert captions == json.loads((folder / "voice.json").read_bytes())


def test_a_stored_checkpoint_resumes_and_a_finished_run_is_still_the_same_run(tmp_path, caplog):
    with caplog.at_level("INFO", "captionkit"):
        resumed = train("mhtn", shutil.copytree(FIXTURES / "unfinished", tmp_path / "unfinished"))
        finished = train("mhtn", shutil.copytree(FIXTURES / "mhtn", tmp_path / "mhtn"))
    assert "Resuming after epoch 30" in caplog.text and "already finished" in caplog.text
    assert resumed.caption(table_for("mhtn")) == finished.caption(table_for("mhtn"))


def test_a_run_from_before_a_setting_existed_has_its_default(tmp_path):
    path = shutil.copytree(FIXTURES / "mhtn", tmp_path / "run") / "run.json"
    record = json.loads(path.read_bytes())
    del record["settings"]["skip_bad_images"], record["settings"]["residual"]
    path.write_text(json.dumps(record))
    assert train("mhtn", path.parent).settings["residual"] == "paper"
    with pytest.raises(ValueError, match="residual was 'paper'"):
        train("mhtn", path.parent, residual="pytorch")


def test_a_stored_cache_serves_its_features_which_are_those_of_today(tmp_path):
    def features(cache):
        captioner = ck.train(
            ck.read_posts(FIXTURES / "pixels.csv"), "nn_image", out=tmp_path / "run", profile="smoke", cache=cache
        )
        return captioner.run.source([str(FIXTURES / "drawing.png")])[:]

    fresh = features(tmp_path / "fresh")
    with patch.object(CachedFeatures, "extract", None):
        np.testing.assert_allclose(features(shutil.copytree(FIXTURES / "cache", tmp_path / "cache")), fresh, atol=1e-6)


def make_data(scratch):
    tables = {
        "posts": ck.synthetic_posts(scratch / "a", 3, 20),
        "styled": synthetic_styled(scratch / "b", ["positive"], 40),
    }
    subjects = sorted({subject for table in tables.values() for subject in table.subject})
    features, rng = {}, np.random.default_rng(0)
    for name, table in tables.items():
        ids = [f"{name}-{Path(image).stem}" for image in table.image]
        features |= {
            key: np.eye(8)[subjects.index(each)] + rng.normal(0, 0.1, 8) for key, each in zip(ids, table.subject)
        }
        kept = table.filter(["caption", "user", "time", "style", "split", "word_sentiment"])
        write_table(kept.assign(image=ids), FIXTURES / f"{name}.csv")
    np.savez(FEATURES, ids=list(features), features=np.float32(list(features.values())))
    drawing = shutil.copy(tables["posts"].image[0], FIXTURES / "drawing.png")
    write_table(
        tables["posts"][:1].filter(["caption"]).assign(image=str(drawing), split="train"), FIXTURES / "pixels.csv"
    )
    ck.train(
        ck.read_posts(FIXTURES / "pixels.csv"), "nn_image", out=scratch / "c", profile="smoke", cache=FIXTURES / "cache"
    )
    with patch("captionkit.runs.pipeline.finish_run"), contextlib.suppress(ValueError):
        train("mhtn", FIXTURES / "unfinished")
    for folder in ("cache/hashes", "unfinished/model"):
        shutil.rmtree(FIXTURES / folder)


if __name__ == "__main__":
    if not FIXTURES.exists():
        with tempfile.TemporaryDirectory() as scratch:
            make_data(Path(scratch))
    for name in MODEL_OF:
        if not (FIXTURES / name).exists():
            with contextlib.chdir(FIXTURES):
                train(name, FIXTURES / name)
            with mock_server() as mock, patch.dict("os.environ", CAPTIONKIT_SERVER=mock.address):
                (FIXTURES / f"{name}.json").write_text(json.dumps(captions_of(name), indent=1) + "\n")
    for lock in FIXTURES.rglob(".lock"):
        lock.unlink()
