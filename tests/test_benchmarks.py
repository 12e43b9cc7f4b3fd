"""The benchmark and feature commands. No test here looks at a real time."""

import subprocess
import sys
from contextlib import nullcontext
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

import captionkit as ck
from captionkit.benchmarks import calls, shortcuts, timing
from captionkit.benchmarks.sflstm import StockCaptioner
from captionkit.benchmarks.suite import benchmark
from captionkit.cli import commands, table_commands
from captionkit.cli.program import main
from captionkit.data.features import CachedFeatures
from captionkit.models.parts.layers import EncoderLayer
from captionkit.report.tables import read_results

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("IPython fastcore nbdev papermill seaborn matplotlib pycocoevalcap".split()))
from captionkit.cli.program import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_the_benchmark_needs_only_the_plain_install(tmp_path):
    arguments = ["benchmark", "metrics", "sflstm_stage_one", "--set", "profile=smoke", "--out", tmp_path / "speed.csv"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "metrics is unavailable" in done.stderr
    assert read_results(tmp_path / "speed.csv").query("metric == 'speedup'").system.tolist() == ["sflstm_stage_one"]


@pytest.mark.parametrize("name", ["mhtn_train", pytest.param("mhtn_greedy", marks=pytest.mark.slow)])
def test_a_faster_wrong_model_is_not_timed(name, monkeypatch):
    monkeypatch.setattr(EncoderLayer, "forward", lambda self, tokens, layout: tokens)
    with pytest.raises(ValueError, match="differ by"):
        benchmark([name], profile="smoke", rounds=1)


class Clock:
    "Stands in for the `time` module. It moves only for the calls that are given a price."

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.now = 0.0
        monkeypatch.setattr(timing, "time", self)
        monkeypatch.setattr(shortcuts, "time", self)

    def perf_counter(self):
        self.now += 1e-9  # so that no job takes no time
        return self.now

    def process_time(self):
        return 2 * self.now

    def price(self, target, seconds):
        owner, name = f"captionkit.benchmarks.{target}".rsplit(".", 1)
        real = getattr(resolve_name(owner), name)

        def priced(*args, **kwargs):
            self.now += seconds
            return real(*args, **kwargs)

        self.monkeypatch.setattr(resolve_name(owner), name, priced)


@pytest.mark.parametrize(
    "name, ours, peer, seconds",
    [
        ("mhtn_train", "workloads.Trainer.step", "padded.TorchMHTN.forward", 2),
        pytest.param("mhtn_beam", "mhtn.decode", "padded.HuggingFaceMHTN.forward", 2, marks=pytest.mark.slow),
        ("sflstm_stage_one", "workloads.Trainer.step", "sflstm.StockCaptioner.forward", 2),
        ("sflstm_stage_two", "workloads.Trainer.step", "sflstm.LoopedSFLSTM.forward", 2),
        ("metrics", "scoring.Scorer.__call__", "scoring.official_scores", 2),
        ("metrics_from_text", "scoring.score", "scoring.official_scores", 2),
        pytest.param("vlm_train", "vlm.our_training", "vlm.stock_training", 1, marks=pytest.mark.slow),
        pytest.param("vlm_suggest", "vlm.our_suggestions", "vlm.stock_samples", 1, marks=pytest.mark.slow),
        ("features", "extraction.CachedFeatures.__call__", "extraction.plain_loop", 2 / 4),  # for each of four images
    ],
)
def test_a_peer_that_takes_three_times_as_long_gives_a_speedup_of_three(name, ours, peer, seconds, monkeypatch):
    if name.startswith("metrics"):
        pytest.importorskip("pycocoevalcap")
    clock = Clock(monkeypatch)
    clock.price(ours, 2)
    clock.price(peer, 6)
    table = benchmark([name], profile="smoke", rounds=1, device="cpu")
    value = table[table.system == name].set_index("metric").value
    assert [value.speedup, value.seconds, value.peer_seconds] == pytest.approx([3, seconds, 3 * seconds])


def test_a_shortcuts_gain_is_the_time_without_it_over_the_time_with_it(monkeypatch):
    "A step takes a second, or three without oneDNN. The other process reports two for each step."
    clock = Clock(monkeypatch)
    reusing = []

    def train(work, stage, batches):
        assert reusing == [True]
        clock.now += len(batches) * (1 if shortcuts.matmul.GAINS else 3)

    def ask(model):
        return [seconds * shortcuts.STEPS_IN_A_ROUND[model] for seconds in (2, 5)]

    monkeypatch.setattr(shortcuts.matmul, "GAINS", True)
    monkeypatch.setattr(shortcuts.Workload, "train", train)
    monkeypatch.setattr(shortcuts, "reusing_memory", lambda device: nullcontext(reusing.append(True)))
    monkeypatch.setattr(shortcuts, "stock_allocator", lambda bench, folder: nullcontext(ask))
    value = benchmark(["shortcuts"], profile="smoke", rounds=3).set_index(["metric", "part"]).value
    for model in ("mhtn", "sflstm"):
        assert value["seconds", model] == pytest.approx(1)
        assert value["gain", f"mallopt in {model}"] == pytest.approx(2)
        assert value["gain", f"onednn in {model}"] == pytest.approx(3)
        assert value["processor_gain", f"mallopt in {model}"] == pytest.approx(2.5)


@pytest.mark.slow
def test_the_second_process_answers_for_each_round_and_its_end_is_reported(tmp_path):
    with shortcuts.stock_allocator(timing.BenchmarkSettings("smoke", rounds=1, device="cpu"), tmp_path) as ask:
        assert np.shape([ask("mhtn"), ask("sflstm"), ask("mhtn")]) == (3, 2)
        with pytest.raises(OSError, match="ended early"):
            ask("mhtn")  # it has batches for the warm-up and one round


@pytest.mark.parametrize("name", ["sflstm_stage_one", pytest.param("sflstm_stage_two", marks=pytest.mark.slow)])
def test_the_stock_lstm_is_timed_in_bf16_too(name, monkeypatch):
    in_bf16 = []
    real = StockCaptioner.inputs

    def inputs(*args):
        in_bf16.append(torch.is_autocast_enabled("cpu"))
        return real(*args)

    monkeypatch.setattr(StockCaptioner, "inputs", inputs)
    benchmark([name], profile="smoke", rounds=1, precision="bf16", device="cpu")
    assert in_bf16[-1] and not in_bf16[0]  # timed in bf16, after a check in fp32


def test_every_command_and_public_function_is_timed():
    "The benchmark notebook's smoke run makes the calls."
    timed = {name.partition(",")[0] for name in calls.programs("pixels")}
    typed = {f"captionkit {name[4:]}" for name in commands.__all__ + table_commands.__all__ if name.startswith("run_")}
    assert typed - timed == {"captionkit sweep", "captionkit benchmark"}
    assert set(ck.__all__) - timed == {"Captioner", "Model", "register", "fetch"}


def test_shards_fill_the_cache_that_training_reads(posts, posts_folder, tmp_path, monkeypatch, capsys):
    command = ["features", str(posts_folder / "posts.csv"), "--profile", "smoke", "--cache", str(tmp_path / "cache")]
    assert [main([*command, "--shard", shard]) for shard in ("0/2", "1/2", "2/2")] == [0, 0, 1]
    assert capsys.readouterr().out.count(f"{len(posts) // 2} images") == 2
    monkeypatch.setattr(CachedFeatures, "extract", property(lambda _: pytest.fail("an image was not in the cache")))
    assert len(ck.train(posts, out=tmp_path / "run", profile="smoke", cache=tmp_path / "cache").losses) == 2
