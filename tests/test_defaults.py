"""Runs that were made before a profile changed, and studies that meet them."""

import json
import warnings

import pytest
from conftest import MODELS
from test_experiments import study_at

import captionkit as ck
from captionkit.engine.training import Trainer
from captionkit.models.registry import resolve
from captionkit.study.datasets import Dataset, with_latest
from captionkit.study.sweeps import Sweep

SMALL = {"backbone": "pixels", "width": 8, "epochs": 2, "device": "cpu"}
ADDED = {"embeddings": "plain", "history_order": "oldest_first", "style_rate": 1.0, "style_passes": 1.0}
CHANGED = {"alpha": "paper", "move_words": False, "monitor": "cider"}


def first_values(model):
    "What the first release's profiles gave a model, where today's may differ."
    names = {*MODELS[model].Settings.names(), *["monitor"] * (model != "voice")}
    return {name: value for name, value in (ADDED | CHANGED).items() if name in names}


def as_released(folder):
    "The first release did not write the later settings."
    record = json.loads((folder / "run.json").read_bytes())
    record["settings"] = {name: value for name, value in record["settings"].items() if name not in ADDED}
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("model, differs", [("sflstm", "move_words was False"), ("mhtn", "embeddings was 'plain'")])
def test_a_run_with_other_defaults_is_refused_and_resumes_with_its_own(
    posts, styled, tmp_path, monkeypatch, model, differs
):
    table = posts if model == "mhtn" else styled.head(50)
    whole = ck.train(table, model, out=tmp_path / "whole", **SMALL, **first_values(model))
    run_pass = Trainer.run_pass

    def stopped(trainer, number, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return run_pass(trainer, number, epoch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_pass", stopped)
        ck.train(table, model, out=tmp_path / "old", **SMALL, **first_values(model))
    as_released(tmp_path / "old")
    for _ in ("resumed", "loaded"):
        with pytest.raises(ValueError, match=f"holds a different run.*{differs}"):
            ck.train(table, model, out=tmp_path / "old", **SMALL)
        old = ck.train(table, model, out=tmp_path / "old", **SMALL, **first_values(model))
        assert old.settings == ck.load(tmp_path / "old").settings == whole.settings
    assert len({(tmp_path / name / "model/weights.safetensors").read_bytes() for name in ("old", "whole")}) == 1


@pytest.fixture
def mine(tmp_path, monkeypatch):
    "Rewrites a profile and a sweep in a workspace of its own."
    monkeypatch.chdir(tmp_path)

    def write(lines):
        sweep = "[sweep mine]\nprofile = mine\nsystems = show_tell"
        (tmp_path / "settings.ini").write_text(f"[captionkit]\n{sweep}\n[profile mine]\nbase = smoke\n{lines}")

    return write


def test_a_changed_profile_is_a_new_run_to_a_study_and_a_new_cell_to_a_sweep(mine, posts, tmp_path):
    seen = []
    for width in (8, 12):
        mine(f"width = {width}")
        with warnings.catch_warnings(action="error"):
            run = study_at("mine", tmp_path / "runs").train(Dataset("holiday", posts), "show_tell")
        seen.append((run.settings["width"], Sweep("mine").cells[0].name))
    assert [width for width, _ in seen] == [8, 12] and seen[0][1] != seen[1][1]


def test_a_sweeps_cell_is_new_when_a_built_in_profile_changes(mine, monkeypatch):
    mine("")
    before = Sweep("mine").cells[0].name
    monkeypatch.setitem(MODELS["show_tell"].profiles["smoke"], "dropout", 0.2)
    assert Sweep("mine").cells[0].name != before


def test_a_data_set_s_profile_can_single_out_a_model(mine, posts, tmp_path):
    mine("[profile mine_holiday]\nshow_tell.width = 12\nwidth = 8")
    study, dataset = study_at("mine", tmp_path / "runs"), Dataset("holiday", posts)
    assert [study.train(dataset, model).settings["width"] for model in ("show_tell", "cdpic")] == [12, 8]


def test_a_profile_can_single_out_a_model(mine):
    mine("sflstm.width = 12\nwidth = 8")
    assert [resolve(model, "mine", {}).model.width for model in ("sflstm", "stylenet")] == [12, 8]
    mine("sflstn.width = 12")
    with pytest.raises(ValueError, match="Did you mean 'sflstm'"):
        resolve("sflstm", "mine", {})


@pytest.mark.parametrize("model", ["mhtn", "sflstm", "stylenet", "finetuned"])
def test_the_paper_profile_keeps_the_printed_settings(model):
    values = resolve(model, "paper", {}).values()
    expected = first_values(model) | ({"monitor": "loss"} if model == "mhtn" else {})
    assert {name: values[name] for name in expected} == expected


def test_a_smaller_set_keeps_each_users_latest_training_posts_and_all_the_rest(posts):
    prepared = ck.prepare(posts).posts
    kept = prepared.id.isin(with_latest(Dataset("synthetic", prepared), 40).posts.id)
    train = prepared.split == "train"
    assert (kept & train).sum() == 40 and kept[~train].all()
    assert (prepared[kept & train].groupby("user").time.min() > prepared[~kept].groupby("user").time.max()).all()
