"""Runs that were made before a profile changed, and studies that meet them."""

import json
import warnings

import pandas as pd
import pytest
from conftest import MODELS
from test_experiments import study_at

import captionkit as ck
from captionkit.engine.training import Trainer
from captionkit.runs.defaults import resolve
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
    "The first release wrote neither `named` nor the later settings."
    record = json.loads((folder / "run.json").read_bytes())
    del record["named"]
    record["settings"] = {name: value for name, value in record["settings"].items() if name not in ADDED}
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("model, differs", [("sflstm", "move_words is False, now True"), ("mhtn", "embeddings")])
def test_a_released_call_resumes_with_its_own_settings_and_warns(posts, styled, tmp_path, monkeypatch, model, differs):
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
        with pytest.warns(UserWarning, match=f"keeps its own settings.*{differs}"):
            old = ck.train(table, model, out=tmp_path / "old", **SMALL)
        assert old.settings == whole.settings
    assert len({(tmp_path / name / "model/weights.safetensors").read_bytes() for name in ("old", "whole")}) == 1


def test_a_setting_that_either_call_named_is_no_default(styled, tmp_path):
    few = styled.head(50)
    ck.train(few, "sflstm", out=tmp_path, **SMALL, move_words=False)
    with pytest.raises(ValueError, match="move_words was False"):
        ck.train(few, "sflstm", out=tmp_path, **SMALL)
    as_released(tmp_path)
    with pytest.raises(ValueError, match="move_words was False"):
        ck.train(few, "sflstm", out=tmp_path, **SMALL, move_words=True)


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


RUN_NAMES = """
study personal mhtn fsa-mhtn-a8391e75
study personal voice fsa-voice-8519d304
study personal eicp fsa-eicp-628b1756
study personal repeat_last fsa-repeat_last-eae5c140
study personal attend2u fsa-attend2u-14e77c99
study personal mhtn synthetic-mhtn-896080a8
cpu personal_ablations mhtn_rnn synthetic-mhtn-17402cb8
paper personal transformer synthetic-transformer-a9962c12
styled styled sflstm_mle flickrstyle-sflstm-ea85c88d
styled styled stylenet flickrstyle-stylenet-22101363
styled styled finetuned flickrstyle-finetuned-22101363
study voice_styled voice_loose flickrstyle-voice-a93c24e1
"""
FIRST_EPOCHS = {"study": {"epochs": 15}, "styled": {"epochs": 100}}


@pytest.mark.parametrize("row", RUN_NAMES.strip().splitlines())
def test_a_released_run_is_found_by_its_own_settings_and_by_no_others(row, tmp_path, monkeypatch):
    "Or users would train their finished runs again, or take them for new ones."
    profile, sweep, system, name = row.split()
    monkeypatch.setattr("captionkit.study.study.train", lambda posts, model, out, **_: out.name)
    dataset = Dataset(name.partition("-")[0], pd.DataFrame({"id": ["a", "b"]}))
    request = Sweep(sweep).requests()[system][0]
    first = first_values(request["model"]) | FIRST_EPOCHS.get(profile, {})
    if dataset.name == "synthetic":
        first = {key: value for key, value in first.items() if key not in ("epochs", "monitor")}
    study = study_at(profile, tmp_path, settings="tracker=tensorboard")
    assert study.train(dataset, **request | first) == name
    assert (study.train(dataset, **request) == name) == (profile == "paper")


def test_a_smaller_set_keeps_each_users_latest_training_posts_and_all_the_rest(posts):
    prepared = ck.prepare(posts).posts
    kept = prepared.id.isin(with_latest(Dataset("synthetic", prepared), 40).posts.id)
    train = prepared.split == "train"
    assert (kept & train).sum() == 40 and kept[~train].all()
    assert (prepared[kept & train].groupby("user").time.min() > prepared[~kept].groupby("user").time.max()).all()
