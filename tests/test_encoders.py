"""Hub backbones against what each family documents, on tiny random models."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

import captionkit as ck
from captionkit.core.hub import HubModel
from captionkit.core.settings import ImageSettings
from captionkit.data import backbones
from captionkit.data.backbones import describe_backbone
from captionkit.data.encoders import FAMILIES
from captionkit.data.extractors import load_backbone
from captionkit.data.features import CachedFeatures

CPU = torch.device("cpu")
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = LAYERS | {"image_size": 32, "patch_size": 8}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}
STAGES = {"hidden_sizes": [8, 8, 8, 8], "depths": [1, 1, 1, 1]}
BOTH = {"vision_config": VIT, "text_config": LAYERS | {"vocab_size": 50000}}
SIZES = dict.fromkeys(FAMILIES, VIT) | dict.fromkeys(["swin", "swinv2"], SWIN) | dict.fromkeys(["clip", "siglip"], BOTH)
SIZES |= dict.fromkeys(["resnet", "convnext", "convnextv2", "poolformer"], STAGES)
SIZES |= dict.fromkeys(["segformer", "pvt_v2"], STAGES | {"num_attention_heads": [1] * 4, "sr_ratios": [1] * 4})
SIZES |= dict.fromkeys(["mobilenet_v1", "mobilenet_v2"], {"depth_multiplier": 0.25})
SIZES |= {"regnet": STAGES | {"groups_width": 8}, "bit": STAGES | {"num_groups": 2}}
SIZES |= {"efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}}
SIZES |= {"cvt": {"embed_dim": [8] * 3, "num_heads": [1] * 3, "depth": [1, 2, 3]}}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    "Puts a model where the hub's client would find it, under a name that is also its folder."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, **_: str(tmp_path / name / file))

    def publish(family):
        torch.manual_seed(0)
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **SIZES.get(family, {}))).eval()
        model.save_pretrained(tmp_path / "owner/model")
        scaling = {"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}
        (tmp_path / "owner/model/preprocessor_config.json").write_text(json.dumps(scaling))
        return model

    return publish


def documented(model, family, pixels):
    "The pooled features and the grid."
    if family == "vit_mae":  # its documentation says to load the encoder's weights into a ViT
        model = hf.ViTModel.from_pretrained("owner/model", config=hf.ViTConfig(**VIT))
    if family in ("clip", "siglip"):
        pooled = model.get_image_features(pixel_values=pixels)
        hidden = model.vision_model(pixel_values=pixels).last_hidden_state
        return getattr(pooled, "pooler_output", pooled), hidden[:, family == "clip" :]
    output = model(pixel_values=pixels)
    hidden = output.last_hidden_state
    if hidden.ndim == 4:
        pooled = getattr(output, "pooler_output", None)
        return hidden.mean((2, 3)) if pooled is None else pooled.flatten(1), hidden.flatten(2).mT
    if family == "ijepa":
        return hidden.mean(1), hidden
    by_class_token = family in ("vit", "deit", "vit_msn", "vit_mae")  # as their classifiers read them
    return hidden[:, 0] if by_class_token else output.pooler_output, hidden[:, -16:]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_gives_what_it_documents(publish, family):
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    expected = documented(publish(family), family, torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    for grid, wanted in zip([False, True], expected):
        backbone = describe_backbone(ImageSettings(backbone="owner/model", image_size=32), grid)
        np.testing.assert_allclose(load_backbone(backbone, CPU)(images), wanted, atol=1e-4 * float(wanted.abs().max()))


@pytest.mark.parametrize("family", ["clip", "siglip", "vit_mae"])
def test_another_size_than_the_model_s_own(publish, family):
    publish(family)
    backbone = describe_backbone(ImageSettings(backbone="owner/model", image_size=48), grid=True)
    assert load_backbone(backbone, CPU)(np.zeros((1, 48, 48, 3), np.uint8)).shape == (1, 36, 16)


def test_an_unknown_family_is_refused_by_name(publish, tmp_path):
    publish("vit")
    (tmp_path / "owner/model/config.json").write_text('{"model_type": "blip"}')
    with pytest.raises(ValueError, match="'owner/model' is a 'blip' model"):
        describe_backbone(ImageSettings(backbone="owner/model"))


def test_timm_s_fixed_sizes_are_resampled(monkeypatch):
    import timm

    create = timm.create_model
    tiny = {"embed_dim": 12, "depth": 1, "num_heads": 1}
    name = "vit_small_patch14_dinov2"
    monkeypatch.setattr(HubModel, "config", lambda *_: {"pretrained_cfg": create(name, **tiny).pretrained_cfg})
    monkeypatch.setattr(timm, "create_model", lambda *_, **options: create(name, **tiny, **options))
    backbone = backbones.Backbone(f"timm/{name}", "0", 56, [0] * 3, [1] * 3)
    images = np.zeros((1, 56, 56, 3), np.uint8)
    assert [load_backbone(replace(backbone, grid=grid), CPU)(images).shape for grid in (0, 1)] == [(1, 12), (1, 16, 12)]


def test_a_released_run_keeps_its_features_and_a_new_run_does_not_get_them(publish, posts, tmp_path, monkeypatch):
    publish("swin")
    options = {"profile": "smoke", "backbone": "owner/model", "image_size": 32, "cache": tmp_path / "cache"}
    with monkeypatch.context() as released:
        released.setattr(backbones, "plain_rule_fits", lambda *_: True)
        old = ck.train(posts, "nn_image", out="old", **options)
    assert "by_family" not in old.run.folder.record()["backbone"]
    image = [posts.image[0]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This run was trained on features")
        new = ck.train(posts, "nn_image", out="new", **options)
    right = CachedFeatures(new.run.source.backbone, tmp_path / "empty", CPU)(image)[:]
    np.testing.assert_allclose(new.run.source(image)[:], right, atol=1e-5)
    assert not np.allclose(old.run.source(image)[:], right, atol=1e-2)
    for reopen in (lambda: ck.load("old", cache="fresh"), lambda: ck.train(posts, "nn_image", out="old", **options)):
        with pytest.warns(UserWarning, match="not those which a swin model documents"):
            np.testing.assert_allclose(reopen().run.source(image)[:], old.run.source(image)[:], atol=1e-5)
