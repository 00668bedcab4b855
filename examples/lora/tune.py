"""Train a LoRA adapter on the output of `eyechart synthesize`, and compare it with the base model on the test split."""

import argparse
from pathlib import Path

import rich
import torch
from datasets import Image, List, load_dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed
from trl import SFTConfig, SFTTrainer

import eyechart

PROCESSOR_SETTINGS = {"do_image_splitting": False}  # must be equal in training and evaluation


def split_chains_into_steps(chains):
    """Return an example for each answer. The preceding messages are its prompt, which is excluded from the loss."""
    examples = {"images": [], "prompt": [], "completion": []}
    for images, messages in zip(chains["images"], chains["messages"], strict=True):
        for answer_index in range(1, len(messages), 2):
            examples["images"].append(images)
            examples["prompt"].append(messages[:answer_index])
            examples["completion"].append([messages[answer_index]])
    return examples


def train_adapter(base_model, training_path, adapter_directory, step_count):
    chains = load_dataset("json", data_files=str(training_path), split="train")
    examples = chains.map(split_chains_into_steps, batched=True, remove_columns=chains.column_names)
    set_seed(0)
    trainer = SFTTrainer(
        model=AutoModelForImageTextToText.from_pretrained(base_model, dtype=torch.float32),
        processing_class=AutoProcessor.from_pretrained(base_model, **PROCESSOR_SETTINGS),
        train_dataset=examples.cast_column("images", List(Image(mode="RGB"))),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=r".*text_model.*\.[qkvo]_proj"),
        args=SFTConfig(
            output_dir=adapter_directory,
            max_steps=step_count,
            per_device_train_batch_size=1,
            learning_rate=1e-3,
            max_length=None,  # truncation could remove image tokens
            bf16=torch.cuda.is_available(),
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    trainer.model.save_pretrained(adapter_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chains", type=Path, help="the --out directory of eyechart synthesize")
    parser.add_argument("--out", type=Path, default=Path("tuned"))
    parser.add_argument("--base", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    training_path = arguments.chains / "messages_train.jsonl"
    benchmark_path = arguments.chains / "benchmark.jsonl"
    for path in (training_path, benchmark_path):
        if not path.is_file() or not path.stat().st_size:
            parser.error(f"{path} is missing or empty")
    if arguments.out.exists():
        parser.error(f"{arguments.out} already exists; pass another --out")

    adapter_directory = arguments.out / "adapter"
    train_adapter(arguments.base, training_path, adapter_directory, arguments.steps)
    results = [
        eyechart.run(benchmark_path, model=model, processor=PROCESSOR_SETTINGS, max_tokens=48, out=arguments.out / name)
        for name, model in (("before", arguments.base), ("after", adapter_directory))
    ]
    rich.print(eyechart.compare(results))


if __name__ == "__main__":
    main()
