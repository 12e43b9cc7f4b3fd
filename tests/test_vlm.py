"""What `vlm` promises beyond the tests that every model takes."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import captionkit as ck
from captionkit.cli.program import main
from captionkit.core.settings import DecodeSettings, NoEffect
from captionkit.data.examples import split_examples
from captionkit.data.text import words
from captionkit.engine.training import Trainer
from captionkit.models.parts.contacts import CONTACT
from captionkit.models.vlm.adapter import adapter_weights
from captionkit.models.vlm.attention import plain_attention
from captionkit.models.vlm.collator import UNSCORED, Collator, reply_logits
from captionkit.models.vlm.entities import EntityFinder
from captionkit.models.vlm.inputs import Photograph
from captionkit.models.vlm.kv_cache import Prefill
from captionkit.models.vlm.options import VLMSettings
from captionkit.models.vlm.pretrained import revision_of
from captionkit.models.vlm.prompts import AuthorProfiles, Outline, PromptFields, outline_of, prompt_fields
from captionkit.models.vlm.reranking import CaptionGenerator, PMIReranker, in_groups
from captionkit.models.vlm.sampling import Sampling, sample_replies
from captionkit.models.vlm.sentences import fragment, mended, sound_part, whole_sentences
from captionkit.models.vlm.toy import TEMPLATE, TOWER, toy_parts, toy_tokenizer, with_fixed_weights
from captionkit.runs.checking import check_posts

RECIPE = {"profile": "smoke", "epochs": 2, "device": "cpu"}
DETAILS = EntityFinder(toy_tokenizer(), ["hackney"])


@pytest.fixture(scope="module")
def few(posts):
    return posts.head(40)


@pytest.fixture(scope="module")
def pair(few, tmp_path_factory):
    "Two users, of whom the first signs every caption."
    first = few.user == few.user[0]
    table = few.assign(caption=(few.opener + " " + few.subject).mask(first, lambda text: text + " @ann"))
    out = tmp_path_factory.mktemp("pair")
    return ck.train(table, "vlm", out=out, drop_duplicates=False, **RECIPE | {"epochs": 10, "patience": 10})


def weights(captioner):
    return load_file(captioner.run.folder.model / "weights.safetensors")


def test_each_user_gets_their_own_voice_and_nobody_anothers_handle(pair, few):
    images = few.image[:3].tolist()
    first, second = few.user.unique()
    for user, opener in few.groupby("user").opener.first().items():
        assert any(opener in caption for caption in pair.caption(images, user=user))
    assert any("@ann" in caption for caption in pair.caption(images, user=first))
    with patch.object(CaptionGenerator, "texts", lambda *_: [{"lovely sun @ann": True, "tiny moon. By @ann": True}]):
        assert "lovely sun @ann" in pair.suggest(images[0], user=first)
        assert pair.suggest(images[0], user=second) == pair.suggest(images[0]) == ["tiny moon."]
        assert len(pair.suggest(images[0], history=[{"caption": "a @ann"}, {"caption": "b @ann"}])) == 2


def test_suggestions_differ_and_the_first_is_the_caption(few, tmp_path):
    unsure = ck.train(few[:12], "vlm", out=tmp_path, **RECIPE)
    suggested = unsure.suggest(few.image[0])
    assert len({frozenset(words(caption)) for caption in suggested}) == 5
    assert suggested[0] == unsure.caption(few.image[0]) == unsure.suggest(few.image[0], n=12)[0]
    again = [unsure.suggest(few.image[0], sample=True, seed=seed) for seed in (1, 1, 2)]
    assert again[0] == again[1] != again[2]


def test_a_name_comes_only_from_the_hint_or_the_same_occasion(pair, few):
    image = few.image[0]
    history = [{"caption": "Off to Porto", "time": "2026-06-01 12:00"}]
    with patch.object(CaptionGenerator, "texts", lambda *_: [{"A boat in Porto": True}]):
        assert pair.caption(image, hint="porto") == "A boat in Porto"
        assert pair.caption(image, history=history, time="2026-06-01 13:00") == "A boat in Porto"
        assert pair.caption(image, history=history, time="2026-06-09") == "A boat"


@pytest.mark.parametrize("hint", ["Porto", "Tromsø", "東京", "<image>", "our last day in Lisbon"])
def test_a_hint_gets_in(pair, few, hint):
    wanted = [] if hint == "<image>" else words(hint)[-1:]
    has_it = [set(wanted) <= set(words(caption)) for caption in pair.suggest(few.image[0], n=3, hint=hint)]
    assert has_it[0] and (has_it[1] or not has_it[2])


def test_a_hint_may_come_from_a_table_or_the_command(pair, mhtn, few, capsys):
    assert "Lisbon" in pair.caption(few[:1].assign(hint="Lisbon"))[0]
    assert main(["caption", str(pair.run.folder.path), few.image[0], "--hint", "Lisbon"]) == 0
    assert "Lisbon" in capsys.readouterr().out
    with pytest.warns(NoEffect, match="hint has no effect on mhtn"):
        mhtn.caption(few.image[0], hint="Lisbon")


def test_only_a_training_post_gets_a_hint_from_its_caption(pair, few):
    model = pair.run.model
    examples = split_examples(few[:1].assign(caption="sun in Lisbon", split="train"), "train", pair.run.source)
    collator = Collator(model.chat_model, model.authors, model.entities(), model.settings.model, 0)
    (trained,) = collator.training(examples, np.array([0]))
    with patch("captionkit.models.vlm.collator.reply_loss", return_value=torch.tensor(1)) as loss:
        collator.held_out(examples)
    (held_out,) = loss.call_args.args[1]
    assert "Mention: Lisbon" in trained.request and UNSCORED not in trained.targets
    assert "Lisbon" not in held_out.request and [each == UNSCORED for each in held_out.targets] == [0, 0, 1, 0]


@pytest.mark.parametrize("attention", ["sdpa", "captionkit_plain"])
def test_examples_that_are_read_together_do_not_see_one_another(pair, few, attention):
    from transformers import AttentionInterface

    model = pair.run.model
    examples = split_examples(few[:3].assign(split="train"), "train", pair.run.source)
    collator = Collator(model.chat_model, model.authors, model.entities(), model.settings.model, 0)
    batch, network = collator.training(examples, np.arange(3)), model.chat_model.network
    inputs = (model.chat_model.inputs(each.request, each.photograph, each.reply[:-1]) for each in batch)
    alone = [network(**own).logits[0, -len(each.reply) :] for own, each in zip(inputs, batch)]
    AttentionInterface.register("captionkit_plain", plain_attention)
    with patch.object(network.get_decoder().config, "_attn_implementation_internal", attention):
        torch.testing.assert_close(reply_logits(model.chat_model, batch), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_strength_needs_no_style_and_at_zero_is_the_pretrained_model(pair, few, tmp_path):
    prompted = ck.train(few, "vlm", out=tmp_path, **RECIPE | {"epochs": 0})
    assert weights(prompted) == {} and prompted.losses.empty
    image = few.image[0]
    assert pair.caption(image) == pair.caption(image, strength=1) != pair.caption(image, strength=0.1)
    short = {"strength": 0, "max_length": 1}
    assert pair.caption(image, **short) == prompted.caption(image, **short)


def test_it_resumes_exactly_and_stores_only_its_adapter(few, tmp_path):
    run_pass = Trainer.run_pass

    def stopping(trainer, number, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return run_pass(trainer, number, epoch)

    with patch.object(Trainer, "run_pass", stopping), pytest.raises(KeyboardInterrupt):
        ck.train(few[:12], "vlm", out=tmp_path / "resumed", **RECIPE)
    checkpoint = load_file(tmp_path / "resumed/checkpoints/phase1.safetensors")
    resumed, whole = (weights(ck.train(few[:12], "vlm", out=tmp_path / out, **RECIPE)) for out in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert all(".lora_" in name or name.startswith("adam") for name in [*checkpoint, *whole])


def test_everyday_ends_on_every_post(few, tmp_path):
    table = few[["image", "caption"]].head(12)
    recipe = {"profile": "everyday", "pretrained": "toy", "image_size": 64, "epochs": 1, "device": "cpu"}
    with patch.object(Collator, "training", autospec=True, side_effect=Collator.training) as trained:
        captioner = ck.train(table, "vlm", out=tmp_path, **recipe)
    seen = {caption for (_, examples, rows), _ in trained.call_args_list for caption in examples.posts.caption[rows]}
    assert "val_loss" in captioner.losses and seen == set(table.caption)
    assert captioner.caption(few.image[20])


def tiny_llava(folder):
    import transformers

    tokenizer = toy_tokenizer()
    config = transformers.LlavaConfig(
        vision_config=TOWER | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        text_config=TOWER | {"model_type": "llama", "vocab_size": len(tokenizer) + 3},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    options = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options).save_pretrained(folder)
    with_fixed_weights(transformers.LlavaForConditionalGeneration(config)).save_pretrained(folder)
    return str(folder)


def test_another_family_trains_through_its_own_processor(few, tmp_path):
    base = tiny_llava(tmp_path / "llava")
    captioner = ck.train(few[:12], "vlm", out=tmp_path / "run", pretrained=base, **RECIPE)
    assert captioner.losses.train_loss.is_monotonic_decreasing
    assert "Porto" in captioner.caption(few.image[0], hint="Porto")
    chat_model = captioner.run.model.chat_model
    seen = [
        chat_model.network(**chat_model.inputs("Hi", Photograph(image, np.empty(0)), [])).logits
        for image in few.image[:2]
    ]
    assert not torch.allclose(*seen)
    record = json.loads((tmp_path / "run/run.json").read_text())["backbone"]
    assert (record["name"], record["revision"]) == (base, revision_of(base))
    shutil.rmtree(base)
    with pytest.raises(OSError, match="cannot be loaded"):
        ck.load(tmp_path / "run").caption(few.image[0])


@pytest.mark.parametrize("fault", ["pickle", "code"])
def test_neither_a_pickle_nor_a_models_own_code_is_run(fault, few, tmp_path):
    network, processor = toy_parts()
    for part in network, processor:
        part.save_pretrained(tmp_path / "base")
    if fault == "pickle":
        (tmp_path / "base/model.safetensors").unlink()
        torch.save(network.state_dict(), tmp_path / "base/pytorch_model.bin")
    else:
        (tmp_path / "base/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.raises(OSError, match="never opened, and a model's own code is never run"):
        ck.train(few, "vlm", out=tmp_path / "run", pretrained=str(tmp_path / "base"), **RECIPE)
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_done_is_refused(pair, few, tmp_path):
    def train(model="vlm", **changes):
        return ck.train(few, model, out=tmp_path / "run", **RECIPE | changes)

    for call, message in [
        (lambda: train("mhtn", epochs=0), "epochs must be at least 1"),
        (lambda: train(image_size=40), "multiple of 32"),
        (lambda: train(monitor="cider"), "only monitor=loss"),
        (lambda: train(features="features.npz"), "Leave out features="),
        (lambda: pair.caption(few.image[0], hint="a" * 1001), "over 1,000 characters"),
        (lambda: pair.caption(few.image[0], style="funny"), "does not write in styles"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert "No: fewshot, vlm. This model looks at the photographs" in str(check_posts(few, "features.npz"))
    with patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError), pytest.raises(OSError) as refusal:
        train(pretrained="owner/model")
    assert "hf download owner/model" in str(refusal.value)


@pytest.mark.parametrize(
    "caption, titles, expected",
    [
        ("Sunset over Whitby", False, ["Whitby"]),
        ("Sunset Over Still Water", True, []),
        ("Sunset Over Hackney", True, ["Hackney"]),
        ("hackney's river, #Lisbon", False, ["hackney's", "#Lisbon"]),
        ("Quintessentiallyobscureham. A park, not Park", False, ["Quintessentiallyobscureham", "Park"]),
        ("So GREY. Fog again, I'm told\nMore soon 😍 Yes", False, []),
        ("f/2.8 on 12/03/1998 (see my.site/a)", False, ["2.8", "12/03/1998", "my.site/a"]),
    ],
)
def test_these_are_the_details(caption, titles, expected):
    assert [term.text for term in DETAILS(caption, titles=titles)] == expected


PIECES = ["sun", "the", "Porto", "Ann", "@bo", "a.org", "1998", "😍", ".", "!", "\n", "#mood", "東京"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map(" ".join), st.booleans(), st.integers(1, 9))
def test_no_caption_has_an_untold_detail_or_too_many_words(text, ended, most):
    for caption in (
        whole_sentences(text, ended, DETAILS, most),
        mended(text, ended, DETAILS, most),
        fragment(text, DETAILS, most),
    ):
        assert not DETAILS(caption) and not CONTACT.search(caption) and len(words(caption)) <= most


def test_a_word_of_one_piece_is_a_learned_name_only_with_its_capital():
    entities = EntityFinder(toy_tokenizer(), ["mountain"])
    assert [len(entities(caption)) for caption in ("the mountain", "Mountain views")] == [0, 1]


@pytest.mark.parametrize("kind", [0, 1], ids=["with the photograph", "without"])
def test_the_sampler_says_when_the_output_is_not_a_number(pair, kind):
    prefills = [Prefill(pair.run.model.chat_model, "Caption this photo.", None) for _ in range(2)]
    prefills[kind].logits = torch.full_like(prefills[kind].logits, torch.nan)
    with pytest.raises(ValueError, match="not a number"):
        sample_replies([Sampling(prefills, torch.full((2, 4), 0.5))], 0.5, DecodeSettings(sample=True))


def test_a_reply_does_not_depend_on_those_that_end_before_it(pair, few):
    chat_model = pair.run.model.chat_model
    photograph = Photograph(few.image[0], pair.run.source([few.image[0]])[:][0])
    prefills = [Prefill(chat_model, "Caption this photo. Use 3 words.", each) for each in (photograph, None)]
    uniform = torch.rand(8, 12, generator=torch.Generator().manual_seed(0))
    settings = DecodeSettings(sample=True, temperature=3)
    (together,) = sample_replies([Sampling(prefills, uniform)], 0.5, settings)
    assert len(set(map(len, together))) > 1
    assert together == [sample_replies([Sampling(prefills, row[None])], 0.5, settings)[0][0] for row in uniform]


def test_a_brief_has_the_users_own_lengths_and_no_name():
    table = pd.DataFrame({"user": ["ann", "bo"] * 3, "caption": ["Fog", "a long note of six words"] * 3})
    examples = split_examples(table.assign(split="train"), "train")
    all_fields = [prompt_fields(examples, row, AuthorProfiles.of(table), VLMSettings(history=1)) for row in (4, 5)]
    assert [set(fields.outlines) for fields in all_fields] == [{Outline(1)}, {Outline(6)}]
    assert all_fields[0] == PromptFields(0, "factual", ["Fog"], [], "", ["fog"], [Outline(1)] * 17)
    assert "ann" not in all_fields[0].request(Outline(1))


@pytest.mark.parametrize(
    "caption, outline",
    [
        ("Fog", Outline(1, "")),
        ("It's half-past six; at last!", Outline(5, "; !")),
        ("Home ❤️\n#mood", Outline(3, "❤️ ⏎ #")),
        ("Ask @ann.", Outline(2, ".")),
    ],
)
def test_this_is_a_captions_mould(caption, outline):
    assert outline_of(caption) == outline


@given(st.lists(st.sampled_from(PIECES), max_size=40).map(" ".join))
def test_a_mould_is_short_and_holds_no_word(caption):
    marks = outline_of(caption).marks
    assert len(marks.split()) <= 12 and "@" not in marks and not any(map(str.isalnum, marks))


def test_the_moulds_follow_an_author_who_has_changed():
    table = pd.DataFrame({"user": "ann", "caption": ["Fog"] * 40 + ["Sun at last!"] * 21, "split": "train"})
    examples = split_examples(table, "train")
    all_fields = [prompt_fields(examples, row, AuthorProfiles.of(table), VLMSettings(mould="marks")) for row in (0, 60)]
    assert [set(fields.outlines) for fields in all_fields] == [{Outline(1, ""), Outline(3, "!")}, {Outline(3, "!")}]


@pytest.mark.parametrize(
    "options, said, unsaid",
    [
        ({"mould": "marks"}, "Mention: Lisbon. Use 3 words. Marks: !", "none"),
        ({"mould": "length"}, "Use 3 words.", "Marks"),
        ({"mould": "none"}, "Lisbon", "words"),
        ({"caption_hints": False}, "Use 3 words.", "Lisbon"),
    ],
)
def test_an_ablation_changes_the_lesson(pair, few, options, said, unsaid):
    model = pair.run.model
    examples = split_examples(few[:1].assign(caption="sun in Lisbon!", split="train"), "train", pair.run.source)
    collator = Collator(model.chat_model, model.authors, model.entities(), VLMSettings(**options), 0)
    (example,) = collator.training(examples, np.array([0]))
    assert said in example.request and unsaid not in example.request and example.targets == example.reply


def test_titles_that_are_all_taken_for_names_give_way_to_a_description(pair, few):
    def texts(generator, searches):
        return [{"Quintessentiallyobscureham" if generator.decoding.strength else "a boat": True}] * len(searches)

    with patch.object(CaptionGenerator, "texts", texts):
        assert pair.caption(few.image[:2].tolist()) == ["a boat"] * 2


@pytest.mark.parametrize("voiced", [["sun", "moon", "tree", "boat", "fish", "day"], ["sun"], []])
def test_five_suggestions_are_five_and_one_is_a_plain_description(pair, few, voiced):
    plain = iter(f"a {word} one" for word in "lovely tiny epic quiet golden funny dreamy wild".split())

    def texts(generator, searches):
        return [dict.fromkeys(voiced if generator.decoding.strength else [next(plain), next(plain)], True)]

    with patch.object(CaptionGenerator, "texts", texts):
        five = pair.suggest(few.image[0])
    assert len(set(five)) == 5 and [each in voiced for each in five] == [n < min(len(voiced), 4) for n in range(5)]


@pytest.mark.parametrize(
    "text, kept",
    [
        ("Sunset over Whitby harbour. A quiet day.", "A quiet day."),
        ("Me and Ann at the beach", ""),
        ("The boat is in Porto.", ""),
        ("A tram in Old Lisbon, at dusk #Portugal", "A tram, at dusk"),
        ("A walk with @bo", ""),
    ],
)
def test_cutting_out_a_name_leaves_no_broken_sentence(text, kept):
    assert mended(text, True, DETAILS, 30) == kept


def test_a_clumsy_caption_comes_last(pair, few):
    with patch.object(
        CaptionGenerator, "texts", lambda *_: [dict.fromkeys(["boat : !", "sun sun", "a [boat", "tiny moon"], True)]
    ):
        assert pair.suggest(few.image[0])[0] == "tiny moon"
        with patch.object(
            PMIReranker, "__call__", lambda _, image, texts: [9 * (text != "tiny moon") for text in texts]
        ):
            assert pair.caption(few.image[0]) == "tiny moon"


def test_the_reranker_chooses_among_the_first_four_that_have_no_fault(pair, few):
    drawn = dict.fromkeys(["sun sun", "sun", "moon", "a tree", "boat", "a fish day"], True)

    def texts(generator, searches):
        searches[0].outline = Outline(1)
        return [drawn]

    with (
        patch.object(CaptionGenerator, "texts", texts),
        patch.object(PMIReranker, "__call__", lambda _, image, texts: list(map(len, texts))),
    ):
        assert pair.suggest(few.image[0], n=6)[0] == pair.caption(few.image[0]) == "a tree"


def test_a_voice_that_only_guesses_names_gets_two_rounds(pair, few):
    def texts(generator, searches):
        return [{"We met Ann" if generator.decoding.strength else "a boat": True}]

    with patch.object(CaptionGenerator, "texts", autospec=True, side_effect=texts) as rounds:
        pair.suggest(few.image[0])
    assert sum(call.args[0].decoding.strength for call in rounds.call_args_list) == 2


def test_a_reply_that_runs_on_is_stopped_and_not_taken_for_whole(pair):
    chat_model = pair.run.model.chat_model
    uniform = torch.rand(8, 60, generator=torch.Generator().manual_seed(0))
    job = Sampling([Prefill(chat_model, "Hi", None)], uniform, most_spaces=1)
    (replies,) = sample_replies([job], 0, DecodeSettings(sample=True, temperature=3))
    assert max(chat_model.chat.decode(reply).count(" ") for reply in replies) == 2 and any(map(job.is_over, replies))


def test_long_notes_are_written_in_smaller_groups():
    def sizes(length):
        search = SimpleNamespace(fields=SimpleNamespace(outlines=[Outline(length)]))
        return list(map(len, in_groups([search] * 12, SimpleNamespace(options=VLMSettings()))))

    assert (sizes(20), sizes(200)) == ([10, 2], [2] * 6)


@pytest.mark.slow
def test_the_real_smolvlm_names_a_colour_and_agrees_with_its_processor(tmp_path):
    from PIL import Image

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    try:
        revision_of(name)
    except OSError:
        pytest.skip(f"needs {name} from the model hub")
    image = str(tmp_path / "red.png")
    Image.new("RGB", (512, 512), "red").save(image)
    table = pd.DataFrame({"image": [image], "caption": "A plain wall of one colour.", "split": "train"})
    captioner = ck.train(table, "vlm", out=tmp_path / "run", pretrained=name, epochs=0, image_size=512, device="cpu")
    assert "red" in words(captioner.caption(image, strength=0, max_length=20))
    chat_model = captioner.run.model.chat_model
    opened = ["Roherty the bar", "Tui, an artist", "Strolling home", "Sunset at last"]
    assert [len(EntityFinder(chat_model.chat.tokenizer, [])(caption)) for caption in opened] == [1, 1, 0, 0]
    chat_model.chat.processor.image_processor.do_image_splitting = False
    features = captioner.run.source([image])[:][0]
    cached, stock = (
        chat_model.network(**chat_model.inputs("Hi", Photograph(image, each), [])).logits
        for each in (features, np.empty(0))
    )
    torch.testing.assert_close(cached[0, -1].softmax(0), stock[0, -1].softmax(0), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "text, kept",
    [
        ("A man in red walks along the old wall.\nA man in a hat waits for him by the gate.", 20),
        ("Off we go to the sea to the sea to the sea and then all the way home again in the dark", 6),
        ("We sat by the fire all night long and talked. " * 4, 10),
    ],
)
def test_a_long_text_may_say_three_words_twice_but_may_not_loop(text, kept):
    assert len(words(sound_part(text, 100))) == kept


def test_a_caption_far_under_its_mould_ranks_behind_a_whole_one(pair, few):
    note = "The boat is on the water.\nIt is a quiet day.\nWe like it."

    def texts(generator, searches):
        searches[0].outline = Outline(16, ". . .")
        return [{"The boat.": True, note: True}]

    with (
        patch.object(CaptionGenerator, "texts", texts),
        patch.object(PMIReranker, "__call__", lambda *_: [9, 1]),
        patch.object(PromptFields, "untold", lambda *_: []),
    ):
        assert pair.suggest(few.image[0], n=2) == [note, "The boat."]


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bf16 instructions")
def test_in_bf16_the_adapter_learns_in_fp32_and_the_run_captions_as_it_does_unfolded(few, tmp_path):
    captioner = ck.train(few, "vlm", out=tmp_path, profile="smoke", backbone_precision="auto", device="cpu")
    chat_model = captioner.run.model.chat_model
    weights = adapter_weights(chat_model.network).values()
    assert chat_model.network.dtype == torch.bfloat16 and {each.dtype for each in weights} == {torch.float32}
    assert captioner.losses.train_loss.is_monotonic_decreasing and captioner.caption(few.image[0])
    with chat_model.at_strength(1):
        merged = Prefill(chat_model, "Caption this photo.", None).logits.float()
    torch.testing.assert_close(
        merged, Prefill(chat_model, "Caption this photo.", None).logits.float(), atol=0.3, rtol=0
    )
