"""What a card needs of the code. Most of it can be checked without one."""

import mmap
import os
import platform
import subprocess
import sys
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import BUILT_IN, MODELS
from judges import tiny_siglip
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import captionkit as ck
from captionkit.benchmarks.mhtn import mhtn_workload
from captionkit.benchmarks.sflstm import styled_workload
from captionkit.benchmarks.timing import BenchmarkSettings
from captionkit.benchmarks.workloads import Workload, made_up_posts
from captionkit.core import matmul
from captionkit.core.devices import autocast
from captionkit.core.memory import reusing_memory
from captionkit.core.processes import pick_device
from captionkit.data.batches import to_device
from captionkit.data.text import EOS
from captionkit.engine.graphs import GraphedLoss, filled_batch
from captionkit.metrics.judge import load_judge
from captionkit.models.neural import NeuralModel, known_words
from captionkit.nn import MHTN, StyleFactualLSTM

CPU = BenchmarkSettings(profile="smoke", device="cpu")
STAGES = pytest.mark.parametrize("model, stage", [("mhtn", 0), ("sflstm", 0), ("sflstm", 1)])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def workload(model, bench, folder):
    return mhtn_workload(bench, folder, 1)[0] if model == "mhtn" else styled_workload(bench, folder)


def loss_and_gradients(loss, work, stage, rows):
    value = loss(work.make_batch(rows))
    gradients = torch.autograd.grad(value, work.trainer.stages[stage].parameters, materialize_grads=True)
    return [tensor.cpu() for tensor in (value, *gradients)]


@STAGES
def test_a_loss_and_its_gradients_never_read_a_value_back(model, stage, tmp_path):
    "Tensors on the meta device have no values, so whatever would make the host wait for a card fails there."
    work = workload(model, CPU, tmp_path)
    meta = torch.device("meta")
    batch = to_device(work.make_batch(work.batches(stage, 1)[0]), meta)
    loss = work.network.to(meta).train().loss(batch)
    (loss * known_words(batch)).backward()
    assert any(weights.grad is not None and weights.grad.is_meta for weights in work.network.parameters())
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


@STAGES
@pytest.mark.skipif(not matmul.HAS_BOTH, reason="needs an x86 build of PyTorch")
def test_onednn_gives_the_stock_loss_and_gradients_and_repeats_them_exactly(model, stage, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "GAINS", True)
    monkeypatch.setattr(matmul, "LARGE", 0)
    work = workload(model, CPU, tmp_path)
    (rows,) = work.batches(stage, 1)

    def loss(batch):
        with matmul.fast_matmul(work.device):
            return work.network.eval().loss(batch)

    results = []
    with patch.object(matmul, "onednn_matmul", wraps=matmul.onednn_matmul) as product:
        for enabled in (False, True, True):
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
            results.append(loss_and_gradients(loss, work, stage, rows))
            assert product.called == enabled
        product.reset_mock()
        work.train(stage, [rows])
        assert product.called
    torch.testing.assert_close(results[1], results[2], atol=0, rtol=0)
    torch.testing.assert_close(results[0], results[1])


@STAGES
def test_bf16_gives_nearly_the_same_loss_and_trains(model, stage, tmp_path):
    losses = []
    for precision in ("fp32", "bf16"):
        work = workload(model, replace(CPU, precision=precision), tmp_path)
        (rows,) = work.batches(stage, 1)
        work.trainer.start_stage(stage)
        losses.append([work.trainer.step(stage, rows, step)[0].item() for step in (1, 2, 3)])
    assert losses[0] != losses[1] and losses[1][-1] < losses[1][0]
    np.testing.assert_allclose(*losses, rtol=0.01)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_while_training_and_returned_afterwards():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    size = 2**27  # glibc would map a block of this size afresh, and unmap it when it is freed
    with reusing_memory(torch.device("cpu")):
        block = torch.ones(size, dtype=torch.uint8)
        in_use = resident()
        del block
        assert in_use - resident() < size / 2
    assert in_use - resident() > size / 2


@pytest.mark.slow
def test_a_traced_mhtn_gives_the_same_loss_and_gradients(tmp_path):
    work = workload("mhtn", CPU, tmp_path)
    loss = work.network.eval().loss
    (rows,) = work.batches(0, 1)
    traced = torch.compile(loss, dynamic=True, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(loss_and_gradients(way, work, 0, rows) for way in (traced, loss)))


TRAIN = """
import sys, captionkit as ck
posts = ck.synthetic_posts(sys.argv[1] + "/posts", users=2, posts_per_user=20)
ck.train(posts, out=sys.argv[2], cache=sys.argv[1], profile="smoke", epochs=2, precision="fp32", dropout=0)
"""


@pytest.mark.slow
def test_a_launchers_fp16_and_accumulation_change_no_weight(tmp_path):
    "These variables are what `accelerate launch` sets."
    launched = {"ACCELERATE_MIXED_PRECISION": "fp16", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "64"}
    for name, variables in {"plain": {}, "launched": launched}.items():
        subprocess.run([sys.executable, "-c", TRAIN, tmp_path, tmp_path / name], env=os.environ | variables, check=True)
    weights = (load_file(next((tmp_path / name).rglob("weights.safetensors"))) for name in ("plain", "launched"))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


MHTNS = [{}, {"history_order": "newest_first"}, {"short_term": False}, {"embeddings": "tied"}, {"image": False}]


def mhtn_without_dropout(device, folder, precision="fp32", **changes):
    "Some of its posts have no history."
    bench = replace(CPU, device=device, precision=precision)
    return Workload("mhtn", made_up_posts(200, 40, words=50), 50, bench, folder, dropout=0, **changes)


@pytest.mark.parametrize("changes", MHTNS, ids=str)
def test_filling_a_batch_changes_no_loss_and_no_gradient(changes, tmp_path):
    work = mhtn_without_dropout("cpu", tmp_path, **changes)
    for rows in [*work.batches(0, 2), np.arange(1)]:
        plain = loss_and_gradients(work.network.loss, work, 0, rows)
        filled = loss_and_gradients(lambda batch: work.network.loss(filled_batch(batch)), work, 0, rows)
        torch.testing.assert_close(filled, plain)


def test_a_network_that_somebody_derived_is_never_graphed(tmp_path):
    work = mhtn_without_dropout("cpu", tmp_path)
    assert work.model.stages(work.examples)[0].graphed
    work.network.__class__ = type("Derived", (type(work.network),), {})
    assert not work.model.stages(work.examples)[0].graphed


def test_cuda_means_each_processs_own_card():
    with patch("captionkit.core.processes.process_state") as state:
        state.return_value.device = torch.device("cuda", 3)
        assert pick_device("cuda") == torch.device("cuda", 3) and pick_device("cpu").type == "cpu"


@needs_gpu
@pytest.mark.parametrize("changes", MHTNS, ids=str)
def test_graphs_give_the_loss_and_gradients_of_plain_calls(changes, tmp_path):
    work = mhtn_without_dropout("cuda", tmp_path, **changes)
    graphed = work.trainer.losses[0]
    batches = 2 * [*work.batches(0, 6), np.arange(3)]
    for step, rows in enumerate(batches, 1):
        torch.testing.assert_close(*(loss_and_gradients(way, work, 0, rows) for way in (graphed, work.network.loss)))
        work.trainer.start_stage(0)
        work.trainer.step(0, rows, step)
    assert isinstance(graphed, GraphedLoss) and 1 < len(graphed.graphs) < len(batches) / 2


@needs_gpu
def test_attention_avoids_cudnn_only_within_a_step():
    with autocast(torch.device("cuda"), "bf16"):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@needs_gpu
def test_a_graph_draws_new_dropout_and_recording_draws_none(tmp_path):
    work = workload("mhtn", replace(CPU, device="cuda"), tmp_path)
    batch = work.make_batch(work.batches(0, 1)[0])
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append([work.trainer.losses[0](batch).item() for _ in range(3)])
    assert losses[0] == losses[1] and len(set(losses[0])) == 3


@needs_gpu
@pytest.mark.parametrize("name, changes", [("mhtn", {}), ("mhtn", {"accumulation_steps": 2}), ("sflstm", {})], ids=str)
def test_a_stopped_run_resumes_on_a_card(name, changes, posts, styled, tmp_path):
    table = posts if name == "mhtn" else styled
    recipe = {"profile": "smoke", "epochs": 3, "device": "cuda", "precision": "fp32", **changes}

    def stop(*_):
        if any(tmp_path.glob("stopped/checkpoints/*.safetensors")):
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(stop), pytest.raises(KeyboardInterrupt):
        ck.train(table, name, out=tmp_path / "stopped", **recipe)
    losses = (ck.train(table, name, out=tmp_path / out, **recipe).losses.val_loss for out in ("stopped", "whole"))
    np.testing.assert_allclose(*losses, rtol=1e-3)


@needs_gpu
@pytest.mark.parametrize("name", [name for name in BUILT_IN if issubclass(MODELS[name], NeuralModel)])
@pytest.mark.parametrize("decoding", [{"beam": 1}, {"beam": 3, "no_repeat_ngram": 2}], ids=str)
def test_a_network_waits_for_the_card_once_for_a_word(name, decoding, posts, styled, tmp_path):
    table = styled.head(125) if MODELS[name].reads.style else posts.head(80)
    captioner = ck.train(table, name, out=tmp_path, profile="smoke", epochs=1, device="cuda")
    network = captioner.run.model.network
    plain = network.step

    def endless(words, state):
        logits, state = plain(words, state)
        logits[:, EOS] = -1e9
        return logits, state

    def waits(words):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as seen, patch.object(network, "step", endless):
                captioner.caption(table.head(1), max_length=words, **decoding)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return Counter(f"{each.filename}:{each.lineno}" for each in seen if "synchronizing" in str(each.message))

    short = waits(2)
    assert (more := waits(6) - short).total() == 4, more


@needs_gpu
def test_a_backbone_and_the_judge_give_the_cpus_values_on_a_card(posts, tmp_path):
    from torchvision.models import resnet101

    save_file(resnet101(zero_init_residual=True).state_dict(), tmp_path / "resnet.safetensors")
    backbone = {"backbone": "resnet101", "image_size": 64, "backbone_weights": str(tmp_path / "resnet.safetensors")}
    judge, few = str(tiny_siglip(tmp_path / "judge")), posts.head(40)
    results = []
    for device in ("cpu", "cuda"):
        own = {"cache": tmp_path / device, "device": device}
        run = ck.train(few, "nn_image", out=tmp_path / f"{device}-run", **own, **backbone).run
        features = run.source(few.image.tolist())[np.arange(len(few))]
        loaded = load_judge(judge, "", torch.device(device))
        images = loaded.embed_images([loaded.reader.pixels(path) for path in few.image])
        results.append([features, images, loaded.embed_texts(loaded.reader.tokens(few.caption.tolist()))])
    for on_cpu, on_card in zip(*results):
        assert np.linalg.norm(on_cpu - on_card) < 0.02 * np.linalg.norm(on_cpu)


@needs_gpu
@pytest.mark.parametrize(
    "model, changes", [("show_tell", {}), ("stylenet", {}), ("mhtn", {"short_term_encoder": "rnn"})], ids=str
)
def test_no_lstm_runs_in_fp16_under_bf16(model, changes, tmp_path):
    posts = made_up_posts(64, 4, words=50).assign(
        style=["factual", "humorous" if model == "stylenet" else "factual"] * 32
    )
    work = Workload(model, posts, 50, replace(CPU, device="cuda"), tmp_path, batch_size=8, **changes)
    types = []
    for name, module in work.network.named_modules():
        if name.endswith("lstm"):
            module.register_forward_hook(lambda module, inputs, outputs: types.append(outputs[0].dtype))
    with autocast(work.device, "bf16"):
        work.network.loss(work.make_batch(work.batches(0, 1)[0]))
    assert set(types) == {torch.float32}


@needs_gpu
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.filterwarnings("ignore::captionkit.core.settings.NoEffect")
def test_every_model_trains_on_a_card_and_captions_alike_on_the_cpu(name, posts, styled, tmp_path):
    table = styled.head(125) if MODELS[name].reads.style else posts.head(80)
    critic = {"self_critical_epochs": 1} if issubclass(MODELS[name], NeuralModel) else {}
    on_card = ck.train(table, name, out=tmp_path, profile="smoke", epochs=3, batch_size=16, device="cuda", **critic)
    on_cpu = ck.load(tmp_path, device="cpu")
    for decoding in ({}, {"beam": 3}, {"sample": True, "seed": 1}):
        pairs = zip(*(each.caption(table.head(10), **decoding) for each in (on_card, on_cpu)))
        assert sum(ours == theirs for ours, theirs in pairs) >= 8


@needs_gpu
@STAGES
def test_a_card_gives_the_loss_and_gradients_of_the_cpu(model, stage, tmp_path):
    results = []
    for device in ("cpu", "cuda"):
        work = workload(model, replace(CPU, device=device), tmp_path)
        for module in work.network.modules():
            module.training = not isinstance(module, torch.nn.Dropout)
        results.append(loss_and_gradients(work.network.loss, work, stage, work.batches(stage, 1)[0]))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)  # cuDNN's LSTM may use TF32


@needs_gpu
@STAGES
def test_a_step_never_waits_for_the_card(model, stage, tmp_path):
    work = workload(model, replace(CPU, device="cuda"), tmp_path)
    batches = work.batches(stage, 3)
    weights = work.trainer.stages[stage].parameters[0]
    work.train(stage, batches)  # recording a graph does wait
    before = weights.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work.train(stage, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not weights.equal(before)


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_from_a_card_captions_alike_on_the_cpu(posts, tmp_path, compiled):
    on_card = ck.train(posts, out=tmp_path, profile="smoke", epochs=8, device="cuda", compile=compiled)
    assert on_card.losses.train_loss.iloc[-1] < 0.8 * on_card.losses.train_loss.iloc[0]
    pairs = zip(on_card.caption(posts), ck.load(tmp_path, device="cpu").caption(posts))
    assert np.mean([ours == theirs for ours, theirs in pairs]) > 0.95


@needs_gpu
def test_the_public_modules_take_padded_tensors_on_a_card():
    captions, image = torch.tensor([[2, 7, 9, 0], [2, 6, 0, 0]]), torch.randn(2, 6)
    calls = {
        MHTN(12, 3, 6, width=8, heads=2, layers=1): [(captions, image, torch.tensor([1, -1]), captions, captions)],
        StyleFactualLSTM(12, 6, ["fun"], width=8, embedding_width=4): [(captions, image), (captions, image, "fun")],
    }
    for module, each in calls.items():
        for arguments in each:
            expected = module.eval().cpu()(*arguments)
            found = module.cuda()(*(part.cuda() if torch.is_tensor(part) else part for part in arguments))
            torch.testing.assert_close(found.cpu(), expected, atol=2e-3, rtol=2e-3)
