"""Fine-tunes a model with LoRA on one very long document, as a single row, under a memory cap."""

from pathlib import Path

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hf_cqsa


def main(model_name: str, document: Path, out: Path, device_memory: str = "24GiB", steps: int = 3):
    on_gpu = torch.cuda.is_available()
    ids = AutoTokenizer.from_pretrained(model_name)(document.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16 if on_gpu else torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    hf_cqsa.enable_streaming(model, device_memory=device_memory)

    print(f"Training on {len(ids):,} tokens.")
    arguments = TrainingArguments(
        out,
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        bf16=on_gpu,
        logging_steps=1,
        save_strategy="no",
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    model.save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
