"""Each library's features against that library's own outputs, on random weights."""

import json
import pickle

import numpy as np
import open_clip
import pytest
import timm
import tiny_models
import torch
import transformers as hf
from encoder_fixtures import DEMO_IMAGES, make_labels
from PIL import Image
from tiny_models.common import ENCODER_CONFIG, make_square_size, make_vision_config

from eyechart.config.model import ModelSettings
from eyechart.encoders.attack import ATTACKED_FEATURE, PixelBounds, attack_images
from eyechart.encoders.extraction import encode_images, get_tower
from eyechart.encoders.heads import LinearHead, to_label_mask
from eyechart.encoders.spec import find_encoder
from eyechart.errors import EyechartError, ModelError
from eyechart.storage.feature_cache import FeatureCache
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import ImageRef

IMAGE_REFS = [ImageRef(str(path), path.name) for path in DEMO_IMAGES[:2]]
IMAGES = [Image.open(path).convert("RGB") for path in DEMO_IMAGES[:2]]
TEXT_CONFIG = ENCODER_CONFIG | {"max_position_embeddings": 16}


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


def find_spec(name, dtype="float32", **settings):
    with ReplyStore() as store:
        return pickle.loads(pickle.dumps(find_encoder(name, ModelSettings(dtype=dtype, **settings), store)))


def check_features(name, expected):
    """Check the features and their order, and that gradients reach the pixels. Returns the tower."""
    spec = find_spec(name)
    features, errors = encode_images(spec, IMAGE_REFS)
    assert errors == {}
    assert list(features) == list(expected)
    for feature_name, vectors in expected.items():
        np.testing.assert_allclose(features[feature_name], vectors.detach(), atol=2e-4)
    head = LinearHead((feature_name,), torch.randn(2, vectors.shape[1]), torch.zeros(2))
    scores = head.compute_scores(torch.from_numpy(features[feature_name]))
    labels = make_labels(scores.argmax(1).tolist(), 2)
    attacked_batch = attack_images(spec, head, IMAGE_REFS, labels, epsilon=1, step_count=1)
    attacked_scores = head.compute_scores(torch.from_numpy(attacked_batch.features[ATTACKED_FEATURE]))
    is_gold = to_label_mask(labels, scores.device)
    assert (attacked_scores[is_gold] - attacked_scores[~is_gold] < scores[is_gold] - scores[~is_gold]).all()
    return get_tower(spec)


def pool_tokens(penultimate, last, prefix_length=1):
    return {"cls": last[:, 0], "cls2": penultimate[:, 0], "patches": last[:, prefix_length:].mean(1)}


def record_last_outputs(blocks):
    """Return a list to which the last two blocks append their outputs."""
    outputs = []
    for block in blocks[-2:]:
        block.register_forward_hook(lambda _, __, output: outputs.append(output))
    return outputs


def save_checkpoint(directory, model):
    """Save `model` with an image processor, and return its inputs for the test images."""
    processor = hf.ViTImageProcessor(size=make_square_size(32))
    model.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return processor(images=IMAGES, return_tensors="pt")


def test_dinov2_applies_the_final_norm_and_excludes_registers(tmp_path):
    model = hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**make_vision_config(32), num_register_tokens=3))
    outputs = record_last_outputs(model.encoder.layer)
    pooled = model(**save_checkpoint(tmp_path, model)).pooler_output
    check_features(tmp_path, pool_tokens(*map(model.layernorm, outputs), prefix_length=4) | {"pooled": pooled})


def test_clip_returns_unnormalized_blocks_and_its_embedding(tmp_path):
    model = hf.CLIPModel(
        hf.CLIPConfig(
            vision_config=make_vision_config(32), text_config=TEXT_CONFIG | {"vocab_size": 99}, projection_dim=8
        )
    )
    outputs = record_last_outputs(model.vision_model.encoder.layers)
    pooled = model.get_image_features(**save_checkpoint(tmp_path, model)).pooler_output
    assert check_features(tmp_path, {"pooled": pooled} | pool_tokens(*outputs)).has_text_tower


def test_siglip_has_no_class_token(tmp_path):
    model = hf.SiglipModel(hf.SiglipConfig(vision_config=make_vision_config(32), text_config=TEXT_CONFIG))
    output = model.get_image_features(**save_checkpoint(tmp_path, model))
    check_features(tmp_path, {"pooled": output.pooler_output, "patches": output.last_hidden_state.mean(1)})


def test_missing_pooler_is_omitted_and_other_missing_weights_are_rejected(tmp_path):
    save_checkpoint(tmp_path, hf.ViTForImageClassification(hf.ViTConfig(**make_vision_config(32))))
    assert list(encode_images(find_spec(tmp_path), IMAGE_REFS).features) == ["cls", "cls2", "patches"]
    hf.ViTConfig(**make_vision_config(32, num_hidden_layers=3)).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="lacks weights"):
        encode_images(find_spec(tmp_path), IMAGE_REFS)


def test_processor_settings_are_validated_and_key_the_cache(tmp_path):
    save_checkpoint(tmp_path, hf.Dinov2Model(hf.Dinov2Config(**make_vision_config(32))))
    default_spec = find_spec(tmp_path)
    raw_spec = find_spec(tmp_path, processor={"do_normalize": False})
    assert FeatureCache("", default_spec.identity).directory != FeatureCache("", raw_spec.identity).directory
    assert not np.allclose(
        encode_images(default_spec, IMAGE_REFS).features["cls"], encode_images(raw_spec, IMAGE_REFS).features["cls"]
    )
    with pytest.raises(EyechartError, match="--processor sise"):
        encode_images(find_spec(tmp_path, processor={"sise": 3}), IMAGE_REFS)


@pytest.mark.parametrize("name", ["eva02_base_patch14_224", "beit3_base_patch16_224", "test_resnet"])
def test_timm_features_equal_the_library_outputs(tmp_path, name):
    sizes = {} if name == "test_resnet" else {"embed_dim": 32, "depth": 3, "num_heads": 2}
    model = timm.create_model(name, **sizes).eval()
    timm.models._hub.save_for_hf(model, tmp_path, model_args=sizes, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    outputs = record_last_outputs(model.blocks) if sizes else []
    pooled = model.forward_head(model.forward_features(torch.stack([*map(transform, IMAGES)])), pre_logits=True)
    check_features(f"timm:{tmp_path}", {"pooled": pooled} | (pool_tokens(*map(model.norm, outputs)) if sizes else {}))


@timm.models.register_model
def eva02_clip_for_tests(pretrained=False, **options):
    return timm.models.eva.eva02_base_patch16_clip_224(
        pretrained, **options | {"embed_dim": 32, "depth": 3, "num_heads": 2}
    )


@pytest.mark.parametrize("name", ["coca_ViT-B-32", "EVA02-B-16"])
def test_open_clip_features_equal_the_library_outputs(tmp_path, name):
    config = open_clip.get_model_config(name) | {"embed_dim": 32}
    for tower in {"text_cfg", "multimodal_cfg"} & config.keys():
        config[tower] |= {"width": 32, "heads": 2, "layers": 1}
    is_coca = name.startswith("coca")
    config["vision_cfg"] |= {"width": 64, "layers": 3} if is_coca else {"timm_model_name": "eva02_clip_for_tests"}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    with pytest.raises(ModelError, match="weights"):
        encode_images(find_spec(f"open_clip:{tmp_path}"), IMAGE_REFS)
    torch.save(model.eval().state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    outputs = record_last_outputs(model.visual.transformer.resblocks if is_coca else model.visual.trunk.blocks)
    pooled = model.encode_image(torch.stack([*map(transform, IMAGES)]), normalize=False)
    tower = check_features(f"open_clip:{tmp_path}", {"pooled": pooled} | pool_tokens(*outputs))
    torch.testing.assert_close(
        tower.encode_text(["a cat"]).cpu(), model.encode_text(open_clip.tokenize(["a cat"], model.context_length))
    )


def test_llava_features_are_the_projector_input_and_output(tmp_path):
    model = hf.AutoModelForMultimodalLM.from_pretrained(tiny_models.build_checkpoint("llava", tmp_path)).base_model
    pixels = hf.AutoProcessor.from_pretrained(tmp_path).image_processor(IMAGES, return_tensors="pt")["pixel_values"]
    hidden = model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
    check_features(tmp_path, {"before": hidden.mean(1), "after": model.multi_modal_projector(hidden).mean(1)})


@pytest.mark.parametrize("family", [name for name in tiny_models.FAMILIES if name not in ("phi4_multimodal", "mllama")])
def test_features_differ_by_image_and_not_by_batch(tmp_path, family):
    spec = find_spec(tiny_models.build_checkpoint(family, tmp_path))
    batch_features = encode_images(spec, IMAGE_REFS).features
    single_features = encode_images(spec, IMAGE_REFS[1:]).features
    for name in ("before", "after"):
        assert not np.allclose(*batch_features[name], atol=1e-3)
        np.testing.assert_allclose(batch_features[name][1:], single_features[name], atol=1e-5)


def test_attack_epsilon_is_in_pixel_levels(tmp_path):
    save_checkpoint(tmp_path, hf.Dinov2Model(hf.Dinov2Config(**make_vision_config(32))))
    std, mean = torch.tensor([[0.1, 0.2, 0.4], [0.4, 0.5, 0.6]])
    tower = get_tower(find_spec(tmp_path, processor={"image_std": std.tolist(), "image_mean": mean.tolist()}))
    bounds = PixelBounds(tower, Image.new("RGB", (40, 50), (1, 100, 254)), epsilon=4)
    pixels = bounds.inputs["pixel_values"]
    for direction, expected in {1: [5, 104, 255], -1: [0, 96, 250]}.items():
        perturbed = bounds.apply_step(pixels, torch.full_like(pixels, direction), step_count=1)[0, :, 9, 9]
        assert (255 * (perturbed * std + mean)).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet18.none", "similar names are resnet18.a1_in1k"),
        ("timm:nothing", "no weights named nothing"),
        ("open_clip:coca_ViT-L-14", "laion2b_s13b_b90k"),
        ("dinov2-small", "An encoder is a Hub id"),
        ("tim:resnet18", "No module named .tim.*timm:NAME"),
        ("openai:gpt", "API model"),
        ("json:JSONDecoder", "needs an `encode"),
    ],
)
def test_invalid_encoder_name_is_explained(name, message):
    with pytest.raises(EyechartError, match=message):
        find_spec(name, dtype=None)
