"""The baseline that uses transformers alone: the processor's chat template, then greedy `generate`."""

import time
from dataclasses import replace

import torch
from harness import Measurement
from PIL import Image
from transformers import AttentionInterface, AutoModelForImageTextToText, AutoProcessor, logging

# A Qwen tower passes sequence boundaries, instead of looping over windows, if the name contains "flash".
TOWER_ATTENTION_NAME = "baseline_tower_flash"


class GenerateBaseline:
    def __init__(self, model_name, processor_settings, dtype=torch.float32, device="cpu"):
        logging.disable_progress_bar()
        self._processor = AutoProcessor.from_pretrained(model_name)
        self._processor_settings = processor_settings
        self.model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=dtype, device_map=device)

    def enable_tower_flash_attention(self):
        AttentionInterface.register(TOWER_ATTENTION_NAME, compute_tower_attention)
        self.model.config.vision_config._attn_implementation = TOWER_ATTENTION_NAME

    def measure_run(self, samples, max_tokens, batch_size=1):
        """Generate a reply to each sample's messages, starting from the image files."""
        results = []
        start_time = time.perf_counter()
        for start in range(0, len(samples), batch_size):
            results += self._generate_batch(samples[start : start + batch_size], max_tokens)
        seconds = time.perf_counter() - start_time
        return Measurement(results, seconds, seconds, {"modes": [f"batch size {batch_size}"]})

    def _generate_batch(self, samples, max_tokens):
        inputs = self._processor.apply_chat_template(
            [load_images(sample.messages) for sample in samples],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": "left", **self._processor_settings},
        ).to(self.model.device, self.model.dtype)
        sequences = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, repetition_penalty=1.0)
        rows = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        replies = self._processor.batch_decode(rows, skip_special_tokens=True)
        return [
            replace(sample, reply=reply, output_tokens=len(row))
            for sample, reply, row in zip(samples, replies, rows, strict=True)
        ]


def load_images(messages):
    def load_part(part):
        return {"type": "image", "image": Image.open(part["path"]).convert("RGB")} if "path" in part else part

    return [message | {"content": list(map(load_part, message["content"]))} for message in messages]


def compute_tower_attention(module, query, key, value, *, scaling, cu_seq_lens_q, max_length_q, **_):
    """Bidirectional attention within each packed sequence, with torch's flash kernel, or with SDPA on a CPU.

    The inputs are [1, heads, tokens, head_dim], and the output is [1, tokens, heads, head_dim].
    """
    if query.is_cpu:
        lengths = cu_seq_lens_q.diff().tolist()
        sequences = zip(*(tensor.split(lengths, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = [torch.nn.functional.scaled_dot_product_attention(*tensors, scale=scaling) for tensors in sequences]
        return torch.cat(outputs, dim=2).transpose(1, 2), None
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    boundaries = cu_seq_lens_q.to(query.device, torch.int32)
    max_length = int(max_length_q)
    outputs = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=boundaries,
        cum_seq_k=boundaries,
        max_q=max_length,
        max_k=max_length,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scaling,
    )
    return outputs[0].unsqueeze(0), None
