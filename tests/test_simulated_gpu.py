"""The path for a GPU, on a simulated one. With a real one, test_devices.py checks what this cannot."""

from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from conftest import BUILT_IN, MODELS
from judges import tiny_siglip
from simulated_gpu import CARD, simulated_gpu

import captionkit as ck
from captionkit.core.settings import DecodeSettings, ImageSettings
from captionkit.data.backbones import describe_backbone
from captionkit.data.extractors import load_backbone
from captionkit.data.text import EOS
from captionkit.engine.checkpoints import TrainingState
from captionkit.engine.training import Trainer
from captionkit.metrics.judge import load_judge
from captionkit.models.neural import NeuralModel
from captionkit.models.vlm.kv_cache import Prefill
from captionkit.models.vlm.sampling import Sampling, sample_replies


@pytest.fixture
def gpu():
    with simulated_gpu() as simulated:
        yield simulated


def waits_of(gpu, job):
    before = gpu.waits.copy()
    job()
    return gpu.waits - before


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.nn.Linear(2, 2)(x),
        lambda x: x[:1].numpy(),
    ],
)
def test_it_refuses_what_cuda_does(gpu, fault):
    fault(torch.ones(2))
    with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        fault(torch.ones(2, device=CARD))


@pytest.mark.parametrize(
    "job, count",
    [
        (lambda x: x * torch.tensor(2) + torch.ones(2).pin_memory().to(CARD, non_blocking=True), 0),
        (lambda x: bool(x[0]), 1),
        (lambda x: x[x > 0].tolist(), 2),
        (lambda x: x[[0]].cpu(), 2),
        (lambda x: x + torch.tensor([1, 2], device=CARD), 1),
    ],
)
def test_it_counts_the_waits(gpu, job, count):
    x = torch.ones(2, device=CARD)
    assert waits_of(gpu, lambda: job(x)).total() == count


def waits_for_words(gpu, captioner, table, **decoding):
    "Those of three more words."
    network = captioner.run.model.network
    plain = network.step

    def endless(words, state):
        logits, state = plain(words, state)
        return logits.index_fill(1, torch.full_like(words[:1], EOS), -1e9), state

    with patch.object(network, "step", endless):
        short, long = (waits_of(gpu, lambda n=n: captioner.caption(table, max_length=n, **decoding)) for n in (2, 5))
    return long - short


def waits_for_tokens(gpu, chat_model):
    prefills = [Prefill(chat_model, "Hi", None)] * 2

    def write(tokens):
        job = Sampling(prefills, torch.full((4, tokens), 0.5))
        assert len(sample_replies([job], 0.5, DecodeSettings(sample=True))[0][0]) == tokens

    with patch.object(chat_model.chat, "end", 0):
        return waits_of(gpu, lambda: write(5)) - waits_of(gpu, lambda: write(2))


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.filterwarnings("ignore::captionkit.core.settings.NoEffect")
def test_every_model_trains_resumes_loads_and_captions_with_few_waits(name, gpu, posts, styled, tmp_path):
    is_network = issubclass(MODELS[name], NeuralModel)
    table = styled.head(125) if is_network and MODELS[name].reads.style else posts.head(12 if name == "vlm" else 40)
    recipe = {"out": tmp_path, "profile": "smoke", "epochs": 2, "batch_size": 128, "device": str(CARD)}
    step, add, in_steps = Trainer.step, TrainingState.add, []

    def counted(trainer, *args):
        assert trainer.device == CARD
        before = gpu.waits.copy()
        sums = step(trainer, *args)
        in_steps.append(gpu.waits - before)
        return sums

    def stopping(state, row):
        add(state, row)
        raise KeyboardInterrupt

    with patch.object(Trainer, "step", counted):
        if is_network or name in ("voice", "vlm"):
            with patch.object(TrainingState, "add", stopping), pytest.raises(KeyboardInterrupt):
                ck.train(table, name, **recipe)
            assert in_steps
        captioner = ck.train(table, name, **recipe)  # which ends by loading what it saved
    assert sum(in_steps, Counter()) == {}

    asked, short = table.tail(1), {"max_length": 3}
    assert captioner.caption(asked, **short) == ck.load(tmp_path, device="cpu").caption(asked, **short)
    if is_network:
        for decoding in ({"beam": 3, "no_repeat_ngram": 2}, {"sample": True}):
            assert (waits := waits_for_words(gpu, captioner, asked, **decoding)).total() == 3, waits
    if name == "vlm":
        assert (waits := waits_for_tokens(gpu, captioner.run.model.chat_model)).total() == 3, waits


def test_self_critical_training_runs(gpu, posts, tmp_path):
    recipe = {"profile": "smoke", "epochs": 1, "self_critical_epochs": 1, "batch_size": 64, "device": str(CARD)}
    assert ck.train(posts.head(40), "mhtn", out=tmp_path, **recipe).losses.phase.tolist() == [1, 2]


def test_a_backbone_and_the_judge_give_the_cpus_values(gpu, posts, tmp_path):
    from torchvision.models import resnet18

    backbone = describe_backbone(ImageSettings(backbone="resnet101", image_size=32))
    images = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    folder, results = str(tiny_siglip(tmp_path)), []
    with patch("captionkit.data.extractors.torchvision_model", return_value=resnet18()):
        for device in (torch.device("cpu"), CARD):
            judge = load_judge.__wrapped__(folder, "", device)
            seen = judge.embed_images([judge.reader.pixels(posts.image[0])])
            results.append(
                [load_backbone(backbone, device)(images), seen, judge.embed_texts(judge.reader.tokens(["hi"]))]
            )
    assert judge.model.device == CARD
    torch.testing.assert_close(*results)
