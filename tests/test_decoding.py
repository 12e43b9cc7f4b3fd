import itertools
import math

import pytest
import torch

from captionkit.core.settings import DecodeSettings
from captionkit.data.text import BOS, EOS, UNK
from captionkit.engine.decoding import decode

WORDS = [5, 6, 7]


def language(seed, end=0.0):
    "Logits from the image and the whole prefix, which the state carries as a code. It loves the unknown token."
    table = torch.randn(997, 8, generator=torch.Generator().manual_seed(seed)) * 2
    table[:, UNK] += 50
    table[:, EOS] += end

    def step(words, state):
        code = (state["code"] * 31 + words) % 997
        return table[code], {"code": code}

    return step


def next_word(step, image, prefix):
    state = {"code": torch.tensor([image])}
    for word in [BOS, *prefix]:
        logits, state = step(torch.tensor([word]), state)
    allowed = WORDS + [EOS] * bool(prefix)
    return dict(zip(allowed, logits[0, allowed].log_softmax(0).tolist()))


def log_probability(step, image, words):
    return sum(next_word(step, image, words[:n])[word] for n, word in enumerate(words))


def plain_beam(step, image, beam, length):
    captions = [[]]
    for _ in range(length):
        offers = [c for c in captions if EOS in c] + [
            [*c, w] for c in captions if EOS not in c for w in next_word(step, image, c)
        ]
        captions = sorted(offers, key=lambda c: -log_probability(step, image, c))[:beam]
    return [[w for w in c if w != EOS] for c in sorted(captions, key=lambda c: EOS not in c)]


@pytest.mark.parametrize("beam", [1, 2, 3, 12])
@pytest.mark.parametrize("seed", range(3))
def test_the_batched_search_equals_a_plain_one_for_each_image(seed, beam):
    step = language(seed)
    found = decode(step, {"code": torch.arange(5)}, DecodeSettings(beam=beam, max_length=5))
    assert found == [plain_beam(step, image, beam, 5) for image in range(5)]


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_finds_the_best_caption(penalty):
    step = language(4)
    captions = [list(words) for n in (1, 2, 3) for words in itertools.product(WORDS, repeat=n)]
    for image in range(4):
        best = max(captions, key=lambda c: log_probability(step, image, [*c, EOS]) / (len(c) + 1) ** penalty)
        settings = DecodeSettings(beam=100, max_length=4, length_penalty=penalty)
        assert decode(step, {"code": torch.tensor([image])}, settings)[0][0] == best


def test_when_no_beam_ends_the_best_unfinished_one_comes_back():
    step = language(0, end=-1000)
    found = decode(step, {"code": torch.arange(2)}, DecodeSettings(beam=3, max_length=4))
    assert [len(caption) for caption in found[0]] == [4, 4, 4]
    assert found[0] == plain_beam(step, 0, 3, 4)


@pytest.mark.parametrize("temperature, top_p", [(1, 1), (3, 1), (3, 0.6)])
def test_samples_follow_the_distribution(temperature, top_p):
    step = language(1)
    count = 2000
    weights = {word: math.exp(value / temperature) for word, value in next_word(step, 0, []).items()}
    kept = {}
    for word in sorted(weights, key=weights.get, reverse=True):
        if sum(kept.values()) < top_p * sum(weights.values()):
            kept[word] = weights[word]
    settings = DecodeSettings(sample=True, max_length=1, temperature=temperature, top_p=top_p)
    drawn = decode(step, {"code": torch.zeros(count, dtype=torch.long)}, settings, torch.arange(count)[:, None] / count)
    for word in WORDS:
        assert drawn.count([[word]]) / count == pytest.approx(kept.get(word, 0) / sum(kept.values()), abs=0.002)


@pytest.mark.parametrize("options", [{}, {"beam": 3}, {"sample": True}, {"consensus": 4}], ids=str)
def test_every_search_says_when_the_output_is_not_a_number(options):
    def step(words, state):
        return torch.where(state["code"][:, None] == 1, torch.nan, torch.ones(8)), state

    uniform = torch.full((2, 5), 0.5) if options.keys() & {"sample", "consensus"} else None
    with pytest.raises(ValueError, match="not a number"):
        decode(step, {"code": torch.arange(2)}, DecodeSettings(max_length=5, **options), uniform)


def repeats(words, n):
    grams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(grams)) < len(grams)


@pytest.mark.parametrize("options", [{}, {"beam": 3}, {"beam": 12}, {"sample": True}], ids=str)
@pytest.mark.parametrize("n", [1, 2, 3])
def test_no_caption_repeats_a_blocked_n_gram_and_shorter_ones_are_allowed(n, options):
    "The language has three words and hates to end, so it repeats itself, and runs out of allowed words."
    step, state = language(0, end=-30), {"code": torch.arange(8)}
    uniform = torch.rand(8, 14, generator=torch.Generator().manual_seed(0)) if "sample" in options else None
    free, blocked = (
        sum(decode(step, state, DecodeSettings(max_length=14, no_repeat_ngram=size, **options), uniform), [])
        for size in (0, n)
    )
    assert any(repeats(words, n) for words in free)
    assert all(words and set(words) <= set(WORDS) and not repeats(words, n) for words in blocked)
    assert n == 1 or any(repeats(words, n - 1) for words in blocked)
