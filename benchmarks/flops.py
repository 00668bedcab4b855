"""The arithmetic limit: the FLOPs of a workload's distinct tokens, and the peak rate of a device."""

import time
from dataclasses import dataclass

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

PEAK_MEASUREMENT_SECONDS = 2.0


@dataclass(frozen=True)
class ImageCost:
    token_count: int  # in the prompt, with any delimiters that the processor adds
    tower_flops: int


@dataclass
class WorkloadCost:
    token_count: int = 0  # through the language model
    flops: int = 0


class FlopCounter:
    """Counts matrix products and attention for Qwen and SmolVLM models, with ideal prefix sharing.

    Each distinct image passes through the tower once, each distinct prompt prefix and generated token through the
    language model once, and each generated token needs one row of logits.
    """

    def __init__(self, model_name, processor_settings=None):
        self._processor = AutoProcessor.from_pretrained(model_name)
        self._processor_settings = processor_settings or {}
        self._config = AutoConfig.from_pretrained(model_name)
        self._image_costs = {}
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(self._config)
        self._weight_counts = dict.fromkeys(("tower", "projector", "language_model", "head"), 0)
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d):
                self._weight_counts[classify_module(name)] += module.weight.numel()
            if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                self._values_per_patch = module.weight[0].numel()

    def count_cost(self, samples):
        cost = WorkloadCost()
        prefix_tree = {}
        image_costs = {path: self._get_image_cost(path) for sample in samples for path in sample.image_paths}
        cost.flops += sum(image_cost.tower_flops for image_cost in image_costs.values())
        for sample in samples:
            if not sample.input_tokens:  # A duplicate request reuses the first one's reply.
                continue
            node = prefix_tree
            position = 0
            for key in self._tokenize_prompt(sample):
                token_count = image_costs[key].token_count if key in image_costs else 1
                if key not in node:
                    self._add_tokens(cost, position, token_count)
                node = node.setdefault(key, {})
                position += token_count
            if position != sample.input_tokens:
                raise ValueError(f"counted {position} tokens, but {sample.question_id} has {sample.input_tokens}")
            self._add_tokens(cost, position, sample.output_tokens - 1)  # The last token is not an input.
            cost.flops += 2 * self._weight_counts["head"] * sample.output_tokens
        return cost

    def _tokenize_prompt(self, sample):
        """Return the prompt's token ids, with each image's path in place of its tokens."""
        text = self._processor.apply_chat_template(sample.messages, add_generation_prompt=True, tokenize=False)
        image_paths = iter(sample.image_paths)
        token_ids = self._processor.tokenizer.encode(text, add_special_tokens=False)
        return [next(image_paths) if token_id == self._config.image_token_id else token_id for token_id in token_ids]

    def _add_tokens(self, cost, start_position, token_count):
        config = self._config.text_config
        layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        pair_count = token_count * start_position + token_count * (token_count + 1) // 2
        cost.token_count += token_count
        cost.flops += 2 * self._weight_counts["language_model"] * token_count
        cost.flops += 4 * config.num_attention_heads * head_dim * pair_count * layer_types.count("full_attention")
        if recurrent_layer_count := layer_types.count("linear_attention"):
            # The delta rule multiplies the state by the key, updates it, and multiplies it by the query.
            state_size = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            cost.flops += 6 * state_size * token_count * recurrent_layer_count

    def _get_image_cost(self, path):
        with Image.open(path) as image:
            size = image.size
        if size not in self._image_costs:
            self._image_costs[size] = self._compute_image_cost(size)
        return self._image_costs[size]

    def _compute_image_cost(self, size):
        inputs = self._processor(
            text=[self._processor.image_token],
            images=[Image.new("RGB", size, "gray")],
            add_special_tokens=False,
            return_tensors="pt",
            **self._processor_settings,
        )
        patch_count = inputs["pixel_values"].numel() // self._values_per_patch
        feature_count = int((inputs["input_ids"] == self._config.image_token_id).sum())
        flops = 2 * self._weight_counts["tower"] * patch_count
        flops += 2 * self._weight_counts["projector"] * feature_count
        flops += 4 * self._config.vision_config.hidden_size * self._count_tower_attention_pairs(inputs, patch_count)
        return ImageCost(inputs["input_ids"].numel(), flops)

    def _count_tower_attention_pairs(self, inputs, patch_count):
        """Return the number of query-key pairs, summed over the tower's layers."""
        config = self._config.vision_config
        if "image_grid_thw" not in inputs:  # Attention is within each tile.
            patches_per_tile = (config.image_size // config.patch_size) ** 2
            return config.num_hidden_layers * patch_count * patches_per_tile
        if not hasattr(config, "window_size"):
            return config.depth * patch_count**2
        window_side = config.window_size // config.patch_size
        window_pair_count = 1
        for side in inputs["image_grid_thw"][0, 1:].tolist():
            full_window_count, remainder = divmod(side, window_side)
            window_pair_count *= full_window_count * window_side**2 + remainder**2
        full_layer_count = len(config.fullatt_block_indexes)
        return full_layer_count * patch_count**2 + (config.depth - full_layer_count) * window_pair_count


def classify_module(name):
    if name == "lm_head":
        return "head"
    if "merger" in name or "connector" in name:
        return "projector"
    return "tower" if "visual" in name or "vision_model" in name else "language_model"


@torch.inference_mode()
def measure_peak_flops(device):
    """Return the sustained FLOP/s of a large matrix product on random data, with the device's fastest kernel.

    The dtype is bfloat16 on CUDA and float32 on a CPU.
    """
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    inputs, weight = torch.randn(2, size, size, dtype=dtype, device=device)
    kernels = [lambda: torch.nn.functional.linear(inputs, weight)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, size)
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, None, "none", [], ""))
    return 2 * size**3 * max(measure_call_rate(kernel, device) for kernel in kernels)


def measure_call_rate(kernel, device):
    calls_per_synchronization = 32 if device == "cuda" else 1
    synchronize = torch.get_device_module(device).synchronize
    kernel()
    synchronize()
    call_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < PEAK_MEASUREMENT_SECONDS:
        for _ in range(calls_per_synchronization):
            kernel()
        synchronize()
        call_count += calls_per_synchronization
    return call_count / (time.perf_counter() - start_time)
