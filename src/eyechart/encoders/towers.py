"""One interface to the encoders of each library: an image to inputs, and inputs to named features.

`cls` and `cls2` are the class token of the last block and of the one before, `patches` is the last block's mean
patch token, and `pooled` is the model's own output. A tower's first feature is its default.
"""

import inspect
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from eyechart.compat.transformers import get_image_setting_names
from eyechart.encoders.linalg import select_device
from eyechart.encoders.spec import EncoderSpec
from eyechart.errors import ModelError, SettingError, format_list
from eyechart.models.local.checkpoint import Checkpoint
from eyechart.models.local.device import DeviceConfig, move_inputs
from eyechart.models.local.engine.encoder_runner import flatten_features, run_tower, select_tower_inputs
from eyechart.models.local.input_processor import ModelInputs
from eyechart.models.local.onednn import pack_linears, unpack_linears
from eyechart.types import Message

logger = logging.getLogger(__name__)

Features = dict[str, torch.Tensor]

_CLASS_TOKENS = ("cls_token", "class_embedding")
_OTHER_TOKENS = ("register_tokens", "distillation_token")
_PROJECTORS = ("multi_modal_projector", "connector", "merger", "aligner", "qformer", "embed_vision")


class Tower:
    model: Any
    has_text_tower = False
    cpu_batch_size = 4
    gpu_batch_size = 32

    def __init__(self, spec: EncoderSpec, device_config: DeviceConfig) -> None:
        assert spec.checkpoint
        self.spec = spec
        self.device_config = device_config
        self.device = select_device(spec.settings)
        self.dtype = getattr(torch, device_config.dtype)
        self._load_model(spec.checkpoint)
        self.model.eval().requires_grad_(False)
        self._is_packed = pack_linears(self.model)
        self.batch_size = self.cpu_batch_size if self.device.type == "cpu" else self.gpu_batch_size
        self.can_run_concurrently = self.device.type == "cpu" and not spec.settings.trust_remote_code
        self._lock = threading.Lock()
        self._has_run = False

    def _load_model(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def prepare(self, image: Image.Image) -> ModelInputs:
        """Return the model's inputs, with the pixels under `pixel_values`. Thread-safe."""
        raise NotImplementedError

    def _forward_images(self, batch: Sequence[ModelInputs]) -> Features:
        raise NotImplementedError

    def encode(self, batch: Sequence[ModelInputs]) -> Features:
        """Thread-safe. The first call holds the lock, since it may unpack the model's layers."""
        with self._lock:
            if not (self._has_run and self.can_run_concurrently) or torch.is_grad_enabled():
                features = self._run_with_fallback(lambda: self._forward_images(batch))
                self._has_run = True
                return features
        return self._forward_images(batch)

    def _run_with_fallback[Output](self, forward: Callable[[], Output]) -> Output:
        """Unpack the linear layers if `forward` fails on packed ones or needs gradients."""
        if self._is_packed and not torch.is_grad_enabled():
            try:
                return forward()
            except RuntimeError:  # some blocks access their layers' weights directly
                pass
        if self._is_packed:
            unpack_linears(self.model)
            self._is_packed = False
        return forward()

    def _forward_text(self, texts: Sequence[str]) -> torch.Tensor:
        raise NotImplementedError

    def encode_text(self, texts: Sequence[str]) -> torch.Tensor:
        return self._run_with_fallback(lambda: self._forward_text(texts))


def _pool_tokens(patch_tokens: torch.Tensor, class_tokens: Sequence[torch.Tensor]) -> Features:
    """`class_tokens` are those of the last two blocks, or empty."""
    return dict(zip(("cls", "cls2"), reversed(class_tokens), strict=False)) | {"patches": patch_tokens.float().mean(1)}


class TransformersTower(Tower):
    def _load_model(self, checkpoint: Checkpoint) -> None:
        import transformers

        settings = self.spec.settings
        if self.spec.adapter:
            raise SettingError("--adapter applies only to a vision-language model's tower")
        self._source = checkpoint.source
        self._arguments = arguments = {**checkpoint.load_arguments, "trust_remote_code": settings.trust_remote_code}
        self._processor = transformers.AutoImageProcessor.from_pretrained(checkpoint.source, **arguments)
        valid_names = get_image_setting_names(self._processor)
        if invalid_names := settings.processor.keys() - valid_names:
            hint = f"this model's processor takes {format_list(sorted(valid_names), 40)}"
            raise SettingError(f"--processor {min(invalid_names)}: {hint}")
        options = {"dtype": self.dtype, "device_map": self.device, "output_loading_info": True, "use_kernels": False}
        self.model, loading_info = transformers.AutoModel.from_pretrained(checkpoint.source, **options, **arguments)
        # A classifier's checkpoint has no pooler, which the base model would initialize randomly.
        if keys := sorted(name for name in loading_info["missing_keys"] if not name.startswith("pooler.")):
            raise ModelError(f"{checkpoint.source} lacks weights, which would be random: {format_list(keys, 3)}")
        self._has_pooler = not loading_info["missing_keys"]
        if hasattr(self.model.config, "mask_ratio"):
            self.model.config.mask_ratio = 0  # a masked autoencoder hides random patches even in evaluation
        self.has_text_tower = hasattr(self.model, "get_text_features")
        vision = getattr(self.model, "vision_model", self.model)
        token_counts = {
            name.rpartition(".")[2]: weight.numel() // weight.shape[-1]
            for name, weight in vision.named_parameters()
            if weight.ndim
        }
        self._has_class_token = any(name in token_counts for name in _CLASS_TOKENS)
        self._prefix_length = sum(token_counts.get(name, 0) for name in (*_CLASS_TOKENS, *_OTHER_TOKENS))
        # The norm that is applied to `last_hidden_state`. CLIP applies none.
        self._norm = getattr(vision, "layernorm", None) or getattr(vision, "norm", None) or torch.nn.Identity()

    def prepare(self, image: Image.Image) -> ModelInputs:
        return dict(self._processor(images=[image], return_tensors="pt", **self.spec.settings.processor))

    def _forward_images(self, batch: Sequence[ModelInputs]) -> Features:
        if len({inputs["pixel_values"].shape for inputs in batch}) > 1:
            return _concat_rows([self._forward_images([inputs]) for inputs in batch])
        inputs = move_inputs(_concat_rows(batch), self.model)
        forward = self.model.get_image_features if self.has_text_tower else self.model
        output = forward(**inputs, output_hidden_states=self._has_class_token, return_dict=True)
        hidden = output.last_hidden_state
        features = {}
        if hidden.ndim == 3:
            cls_tokens = [self._norm(output.hidden_states[-2][:, 0]), hidden[:, 0]] if self._has_class_token else []
            features = _pool_tokens(hidden[:, self._prefix_length :], cls_tokens)
            mask = inputs.get("pixel_attention_mask")
            if mask is not None and mask.shape == hidden.shape[:2]:
                features["patches"] = (hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        if not self._has_pooler or output.get("pooler_output") is None:
            return features or {"patches": hidden.float().mean((2, 3))}
        pooled = {"pooled": output.pooler_output.flatten(1)}
        return features | pooled if self._has_class_token and not self.has_text_tower else pooled | features

    def _forward_text(self, texts: Sequence[str]) -> torch.Tensor:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self._source, **self._arguments)
        # SigLIP pools the last position, so it needs the padding that it was trained with.
        length = self.model.config.text_config.max_position_embeddings
        tokens = tokenizer(list(texts), padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        features: torch.Tensor = self.model.get_text_features(**tokens.to(self.device), return_dict=True).pooler_output
        return features


def _concat_rows(batches: Sequence[Features]) -> Features:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


class VisionLanguageTower(Tower):
    """`before` and `after` are the means of the projector's input and output tokens."""

    cpu_batch_size = 1
    gpu_batch_size = 8

    def _load_model(self, checkpoint: Checkpoint) -> None:
        from eyechart.models.local.loading import load_model

        self.model, self._processor = load_model(checkpoint, self.spec.adapter, self.spec.settings, self.device_config)
        projectors = [layer for name, layer in self.model.named_modules() if name.rpartition(".")[2] in _PROJECTORS]
        if not projectors or not hasattr(self.model.base_model, "get_image_features"):
            raise ModelError(f"{self.spec.name} cannot compute image features without its language model")
        self._local = threading.local()
        projectors[0].register_forward_pre_hook(self._record_input, with_kwargs=True)

    def _record_input(self, _: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        tokens = next((keywords[name] for name in ("encoder_hidden_states", "inputs_embeds") if name in keywords), None)
        tokens = arguments[0] if tokens is None else tokens
        self._local.inputs.append(tokens.reshape(-1, tokens.shape[-1]))

    def prepare(self, image: Image.Image) -> ModelInputs:
        try:
            inputs, _ = self._processor.preprocess_image(image)
        except IndexError:  # BLIP-2's processor returns no placeholder
            with self._lock:
                inputs = self._processor.process_batch([([Message("user", ("?",))], [image])])
        return inputs

    def _forward_images(self, batch: Sequence[ModelInputs]) -> Features:
        means = []
        for inputs in batch:
            self._local.inputs = []
            output = run_tower(self.model, select_tower_inputs(self.model, inputs))
            before = torch.cat(self._local.inputs)
            tokens = {"before": before, "after": flatten_features(output.pooler_output)}
            means.append({name: rows.float().mean(0, keepdim=True).cpu() for name, rows in tokens.items()})
        return _concat_rows(means)


class _TransformTower(Tower):
    """For libraries whose preprocessing is a function from an image to a tensor of fixed size."""

    _transform: Any

    def prepare(self, image: Image.Image) -> ModelInputs:
        return {"pixel_values": self._transform(image)[None]}

    def _stack_pixels(self, batch: Sequence[ModelInputs]) -> torch.Tensor:
        return _concat_rows(batch)["pixel_values"].to(self.device, self.dtype)


def _has_token_outputs(model: Any) -> bool:
    forward = getattr(model, "forward_intermediates", None)
    return forward is not None and "return_prefix_tokens" in inspect.signature(forward).parameters


def _format_uri(checkpoint: Checkpoint) -> str:
    return f"{'local-dir' if Path(checkpoint.source).is_dir() else 'hf-hub'}:{checkpoint.source}"


class TimmTower(_TransformTower):
    def _load_model(self, checkpoint: Checkpoint) -> None:
        import timm

        suffix = f"@{checkpoint.revision}" if checkpoint.load_arguments else ""
        self.model = timm.create_model(_format_uri(checkpoint) + suffix, pretrained=True).to(self.device, self.dtype)
        self._transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))

    def _forward_images(self, batch: Sequence[ModelInputs]) -> Features:
        pixels = self._stack_pixels(batch)
        features = {}
        if _has_token_outputs(self.model):
            hidden, blocks = self.model.forward_intermediates(
                pixels, indices=2, return_prefix_tokens=True, norm=True, output_fmt="NLC"
            )
            pairs = [block if isinstance(block, tuple) else (block, None) for block in blocks]
            has_class_token = getattr(self.model, "cls_token", None) is not None
            features = _pool_tokens(pairs[-1][0], [prefix[:, 0] for _, prefix in pairs if has_class_token])
        else:
            hidden = self.model.forward_features(pixels)
        return {"pooled": self.model.forward_head(hidden, pre_logits=True)} | features


class OpenClipTower(_TransformTower):
    has_text_tower = True

    def _load_model(self, checkpoint: Checkpoint) -> None:
        import open_clip

        self._name = _format_uri(checkpoint)
        options = {}
        if checkpoint.config_path.name != "open_clip_config.json":
            self._name, _, tag = checkpoint.source.partition("/")
            # Without this option, open_clip only warns, and runs OpenAI's weights with another activation.
            quick_gelu = open_clip.get_pretrained_cfg(self._name, tag).get("quick_gelu", False)
            options = {"pretrained": tag, "force_quick_gelu": quick_gelu}
        self.model, self._transform = open_clip.create_model_from_pretrained(self._name, **options)
        self.model.to(self.device, self.dtype)

    def _forward_images(self, batch: Sequence[ModelInputs]) -> Features:
        pixels = self._stack_pixels(batch)
        visual = self.model.visual
        trunk = getattr(visual, "trunk", visual)
        has_tokens = hasattr(trunk, "class_embedding") or _has_token_outputs(trunk)
        if getattr(self.model, "attn_pool", None) or not has_tokens:
            return {"pooled": self.model.encode_image(pixels, normalize=False)}
        output = visual.forward_intermediates(pixels, indices=2, output_fmt="NLC", output_extra_tokens=True)
        has_class_token = any(getattr(trunk, name, None) is not None for name in _CLASS_TOKENS)
        cls_tokens = [prefix[:, 0] for prefix in output["image_intermediates_prefix"]] if has_class_token else []
        return {"pooled": output["image_features"]} | _pool_tokens(output["image_intermediates"][-1], cls_tokens)

    def _forward_text(self, texts: Sequence[str]) -> torch.Tensor:
        import open_clip

        features: torch.Tensor = self.model.encode_text(open_clip.get_tokenizer(self._name)(texts).to(self.device))
        return features


def load_tower(spec: EncoderSpec) -> Tower:
    assert spec.checkpoint
    device_config = DeviceConfig.from_settings(spec.settings)
    tower_class: type[Tower] = TimmTower if spec.library == "timm" else OpenClipTower
    if spec.library == "transformers":
        import transformers

        arguments = {**spec.checkpoint.load_arguments, "trust_remote_code": spec.settings.trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(spec.checkpoint.source, **arguments)
        if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
            return VisionLanguageTower(spec, device_config)
        transformers.logging.disable_progress_bar()
        tower_class = TransformersTower
    logger.info("Loading %s (%s, %s)", spec.name, device_config.device, device_config.dtype)
    return tower_class(spec, device_config)
