"""The experiment notebooks at the smoke profile, and the study code that they share."""

import json
import re
import shutil
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import papermill
import pytest
from conftest import ROOT
from notebooks import check_experiment, check_table, code_cells, declared, promised_files, run_notebook, shared_runs

import captionkit as ck
from captionkit.core.settings import NoEffect
from captionkit.metrics.claims import judge_claims
from captionkit.metrics.result import Scores
from captionkit.models.registry import find_model
from captionkit.study.comparison import Comparison
from captionkit.study.study import Study
from captionkit.study.sweeps import Sweep
from captionkit.study.tuning import tune, tuned_variants, variants_at_kept_rate

EXPERIMENTS = sorted((ROOT / "nbs/experiments").glob("*.ipynb"))
TRAIN = ROOT / "nbs/experiments/02_train.ipynb"
each_experiment = pytest.mark.parametrize("notebook", EXPERIMENTS, ids=lambda path: path.stem)


@pytest.fixture
def runs(tmp_path_factory):
    return shared_runs(tmp_path_factory)


def study_at(profile, runs, **parameters):
    "A study of several systems."
    return Study({"profile": profile, "runs": str(runs), "settings": ""} | parameters)


def train_notebook(runs, **parameters):
    return run_notebook(code_cells(TRAIN), profile="smoke", runs=str(runs), **parameters)


def every_system_keeps_the_repeated_posts(variables):
    "Or a paired comparison on one person's table would meet different test posts."
    runs = variables["personal"].runs
    assert {run.settings["drop_duplicates"] for own in runs.values() for run in own} == {False}


def no_styled_score_stands_without_its_style(variables):
    by_block = variables["measured"].groupby(["system", "style", "references"]).metric.agg(set)
    assert all("style_accuracy" in metrics for metrics in by_block) and "people" in by_block
    assert variables["claims"][["style_accuracy", "rival_style_accuracy"]].notna().all(axis=None)


OWN_CHECKS = {
    "07_compare_styled": no_styled_score_stands_without_its_style,
    "13_truth_and_voice": every_system_keeps_the_repeated_posts,
}


@pytest.mark.slow
@each_experiment
def test_an_experiment_writes_its_tables_and_figures_from_any_folder(notebook, runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = check_experiment(notebook.stem, code_cells(notebook), runs, tmp_path / "out")
    printed = capsys.readouterr().out
    said = [printed, *map(str, variables["Out"]), *(path.read_text("utf-8") for path in tmp_path.glob("out/*.csv"))]
    assert re.findall(r"\bholds\b|does not hold|cannot be told", "".join(said)) == []
    assert "This is a smoke run" in printed and re.search("(figures|runs) go to", printed)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    if notebook.stem in OWN_CHECKS:
        OWN_CHECKS[notebook.stem](variables)


def test_one_benchmark_measured_again_replaces_only_its_own_rows(runs, tmp_path, monkeypatch):
    saved = pd.read_csv(shutil.copy(ROOT / "figures/benchmarks.csv", tmp_path))
    fresh = saved[saved.system == "voice_scale"].drop(columns=["commit", "training_seeds", "processor"]).assign(value=1)
    monkeypatch.setattr("captionkit.benchmarks.suite.benchmark", lambda names, **_: fresh[fresh.system.isin(names)])
    cells = code_cells(ROOT / "nbs/experiments/10_benchmark.ipynb")
    run_notebook(cells, only="voice_scale", runs=str(runs), figures=str(tmp_path))
    table = pd.read_csv(tmp_path / "benchmarks.csv")
    assert table.value[table.system == "voice_scale"].tolist() == [1] * len(fresh)
    kept, before = (rows[rows.system != "voice_scale"].reset_index(drop=True) for rows in (table, saved))
    pd.testing.assert_frame_equal(kept, before)


@each_experiment
def test_papermill_can_list_every_parameter(notebook):
    "It cannot read a line whose comment has an equals sign, and then warns that the parameter is unknown."
    assert list(papermill.inspect_notebook(notebook)) == declared(code_cells(notebook))


def test_a_mistyped_parameter_fails_at_once(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'model'"):
        train_notebook(tmp_path / "runs", modle="repeat_last")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_sweep_s_cell_runs_through_papermill_with_several_metrics_and_no_alarm(runs):
    grid = {"profile": "smoke", "runs": str(runs), "systems": "repeat_last", "dataset": "fsa", "seed": "1"}
    sweep = Sweep("styled", grid | {"metrics": "rouge_l cider", "image_size": "64"})
    assert sweep.run() == {}
    check_table(sweep.folder / "results.csv")
    assert pd.read_csv(sweep.folder / "results.csv").metric.tolist() == ["rouge_l", "cider", "distinct"]
    cells = json.loads(sweep.file(sweep.cells[0], "ipynb").read_bytes())["cells"]
    outputs = str([cell.get("outputs") for cell in cells])
    assert "repeat_last on synthetic posts" in outputs and "has no effect" not in outputs


@pytest.mark.parametrize("metrics", ["cider,rouge_l", "cider, rouge_l"])
def test_every_block_gets_the_metrics_that_were_asked_for(runs, metrics):
    table = train_notebook(runs, dataset="flickrstyle", model="nn_image", metrics=metrics)["table"]
    by_block = table.groupby(["style", "references"]).metric.agg(set)
    assert by_block.tolist() == [{"cider", "rouge_l", "distinct"}] * 4


@pytest.mark.parametrize("given, passed", [({}, {}), ({"judge": "mine"}, {"judge": "mine"})])
def test_the_judge_is_passed_on_only_if_given(runs, monkeypatch, given, passed):
    heard = []

    def evaluate(captioner, posts, split, style, metrics, **options):
        heard.append(options)
        return ck.evaluate(captioner, posts, split, metrics=metrics)

    monkeypatch.setattr("captionkit.study.comparison.evaluate", evaluate)
    train_notebook(runs, model="repeat_last", **given)
    assert heard == [passed]


@pytest.mark.slow
def test_a_metric_s_note_reaches_the_results_beside_the_model_s_caveat(runs, tmp_path, monkeypatch):
    plain = Scores.including

    def with_a_note(self, measures):
        return plain(self, {name: replace(measure, note="take care") for name, measure in measures.items()})

    monkeypatch.setattr(Scores, "including", with_a_note)
    monkeypatch.setattr(find_model("repeat_last"), "caveat", "a parrot")
    train_notebook(runs, model="repeat_last", metrics="cider", results=str(tmp_path / "scores.csv"))
    assert pd.read_csv(tmp_path / "scores.csv").note.fillna("").tolist() == ["a parrot; take care", "a parrot"]
    study = study_at("smoke", runs)
    styled = study.dataset("flickrstyle")
    table = Comparison({"nearest": study.train(styled, "nn_image")}, styled.posts, "test").table()
    assert set(table.note[table.metric == "cider"]) == {"take care"}


@pytest.mark.slow
def test_only_the_one_model_notebook_warns_and_only_of_what_its_user_passed(runs, monkeypatch):
    unused = {"image_size", "share_factual", "seed", "beam"}
    monkeypatch.setattr(find_model("repeat_last"), "unused_settings", lambda self: unused)
    with pytest.warns(NoEffect) as caught:
        train_notebook(runs, model="repeat_last", settings="image_size=64", decoding="beam=2")
    assert [str(each.message).split()[0] for each in caught if each.category is NoEffect] == ["image_size", "beam"]

    study = study_at("smoke", runs, settings="image_size=64")
    with warnings.catch_warnings(action="error", category=NoEffect):
        dataset = study.dataset("fsa")
        comparison = Comparison(
            {name: study.train(dataset, name) for name in ("repeat_last", "nn_user")}, dataset.posts, "test"
        )
        comparison.again(beam=2)
    recorded = comparison.runs["repeat_last"][0].settings
    assert recorded["image_size"] == 64 and recorded["share_factual"] == str(study.cache / "factual")


def test_a_model_without_epochs_is_trained_once(tmp_path):
    study = study_at("smoke", tmp_path)
    requests = [{"model": "repeat_last", "learning_rate": rate} for rate in (0.1, 0.2)]
    tuned = tune(study, study.dataset("fsa"), requests, seeds=3)
    assert tuned.request == requests[0] and len(list(tmp_path.glob("*repeat_last*"))) == 1


def test_a_tuned_system_s_seeds_differ_whichever_is_its_first(runs):
    study = study_at("smoke", runs)
    tuned = tune(study, study.dataset("synthetic"), [{"model": "cdpic", "epochs": 1, "seed": 1}], seeds=2)
    assert [run.settings["seed"] for run in tuned.captioners] == [1, 2]


def test_a_variant_chooses_its_own_rate_or_takes_that_of_its_whole_model(tmp_path, monkeypatch):
    "A rate of zero learns nothing. In an endless warm-up the two rates tie, and the first is kept."
    sweeps = "[sweep personal]\nlearning_rate = 0, 0.02\nepochs = 3\nsystems = cdpic\n"
    sweeps += "[sweep parts]\nsystems = cold: model=cdpic warmup_steps=1000000000\n"
    (tmp_path / "settings.ini").write_text(f"[captionkit]\n{sweeps}")
    monkeypatch.chdir(tmp_path)
    study = study_at("smoke", tmp_path)
    for variants, rate in [(tuned_variants, 0), (variants_at_kept_rate, 0.02)]:
        ((system, runs),) = variants(study, study.dataset("synthetic"), "parts", 2)
        kept = [[run.settings[name] for name in ("learning_rate", "warmup_steps", "seed")] for run in runs]
        assert (system, kept) == ("cold", [[rate, 10**9, 0], [rate, 10**9, 1]])


def test_a_claim_refuses_other_items_and_keeps_an_odd_name_whole():
    truth = {number: f"thing{number} here" for number in range(9)}
    right = ck.score(truth, truth)
    wrong = ck.score(dict.fromkeys(truth, "no"), truth)
    assert judge_claims({"a + b": right, "c, d": wrong}, {"claim": ("a + b", "c, d")}).verdict.tolist() == ["holds"]
    others = {key + 1: text for key, text in truth.items()}
    with pytest.raises(ValueError, match="different items"):
        judge_claims({"a": right, "b": ck.score(others, others)}, {"claim": ("a", "b")})


def test_one_notebook_writes_each_committed_figure():
    promised = [file for notebook in EXPERIMENTS if notebook != TRAIN for file in promised_files(notebook.stem)]
    by_make_gpu = ["benchmarks_gpu.csv"]
    assert sorted(promised + by_make_gpu) == sorted(path.name for path in ROOT.glob("figures/*"))
    with pytest.raises(ValueError):
        promised_files("99_unlisted")


@each_experiment
@pytest.mark.parametrize(
    "given", [{"modle": "a"}, {"modle": ["a", "list"]}, {"profile": "smoke", "modle": None}], ids=str
)
def test_papermill_s_own_cell_of_parameters_is_checked(notebook, given, tmp_path):
    papermill.execute_notebook(notebook, tmp_path / "out.ipynb", given, prepare_only=True)
    cells = code_cells(tmp_path / "out.ipynb")
    first = next(number for number, cell in enumerate(cells) if "Study(globals())" in cell)
    with pytest.raises(ValueError, match="parameter 'modle'"):
        exec("\n".join(cells[: first + 1]), {})


def test_a_notebook_s_first_cells_can_be_run_again_after_the_rest(runs):
    variables = train_notebook(runs, model="repeat_last", seed="3")
    assert (variables["seed"], Study(variables).meant) == (3, {"profile", "runs", "model", "seed"})
    exec(code_cells(TRAIN)[0].replace('"cpu"', '"smoke"'), variables)
    assert Study(variables).meant == set()


@pytest.mark.parametrize("asked, folder", [("", "runs/figures"), ("1", "figures")])
def test_only_make_overwrites_the_committed_figures(tmp_path, monkeypatch, asked, folder):
    (tmp_path / "settings.ini").write_text("[captionkit]\nfigures = figures\nruns = runs\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAPTIONKIT_WRITE_FIGURES", asked)
    monkeypatch.setattr("captionkit.study.study.gather", lambda *_: None)
    exec(code_cells(EXPERIMENTS[0])[0], namespace := {})
    assert Study(namespace).figures == tmp_path / folder


@pytest.mark.slow
def test_the_large_set_is_trained_at_one_rate_and_joins_the_table(runs, tmp_path):
    "Its newest post has the features and words of another user's oldest, which only readers of images can tell."
    posts = study_at("smoke", runs).dataset("synthetic").posts.sort_values("time", ignore_index=True)
    oldest, newest = posts.index[posts.user != posts.user.iloc[-1]][0], posts.index[-1]
    posts["image"], vectors = [f"image{row}" for row in posts.index], np.eye(len(posts))
    posts.loc[[oldest, newest], "caption"], vectors[newest] = "the very same words", vectors[oldest]
    posts[["image", "caption", "user", "time"]].to_csv(tmp_path / "synthetic.csv", index=False)
    np.savez(tmp_path / "features.npz", ids=posts.image.to_numpy(str), features=vectors)
    files = {"datasets": str(tmp_path / "synthetic.csv"), "features": str(tmp_path / "features.npz")}
    cells = code_cells(ROOT / "nbs/experiments/05_compare_personal.ipynb")
    given = {"large": "synthetic", "models": "mhtn, nn_image, repeat_last", "runs": str(runs), "figures": str(tmp_path)}
    variables = run_notebook(cells, profile="smoke", **files, **given)
    assert f"image{newest}" not in set(variables["comparisons"]["synthetic"].scores["repeat_last"][0].per_item.image)
    assert variables["tried"] == {} and variables["best"] == "nn_image"
    table = pd.read_csv(tmp_path / "personal_comparison.csv").query("source == 'measured' and metric == 'cider'")
    assert table.system.tolist() == ["mhtn", "nn_image", "repeat_last", "fewshot"]


def test_people_are_one_row_with_the_facts_and_the_style_of_their_own_captions(runs):
    study = study_at("smoke", runs)
    styled = study.dataset("flickrstyle")
    comparison = Comparison({"nn": study.train(styled, "nn_image")}, styled.posts, "test", ["cider", "style_accuracy"])
    people = comparison.table().query("system == 'people' and style == 'romantic'").set_index(["references", "metric"])
    test = styled.posts.query("split == 'test'")
    own, facts = test[test["style"] == "romantic"], test[test["style"] == "factual"].groupby("image").caption.agg(list)
    assert people.value.to_dict() == {
        ("romantic", "style_accuracy"): 1,
        ("factual", "cider"): pytest.approx(ck.score(own.caption, own.image.map(facts)).corpus["cider"]),
        ("factual", "style_accuracy"): 1,
    }
