"""Fine-tunes a hybrid or a stock model with LoRA and Trainer, on a text file with one example on each line."""

from pathlib import Path

import torch
import typer
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

import hf_cqsa  # noqa: F401 (registers "cqsa" and the hybrid)


def main(model_name: str, examples: Path, out: Path, epochs: int = 1):
    on_gpu = torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    lines = [line for line in examples.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    rows = Dataset.from_dict({"input_ids": tokenizer(lines).input_ids})
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = AutoModelForCausalLM.from_pretrained(model_name, attn_implementation="cqsa", dtype=dtype)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

    arguments = TrainingArguments(out, num_train_epochs=epochs, learning_rate=2e-4, bf16=on_gpu, save_strategy="no")
    # A batch is packed into one row, so it needs no padding. Its examples do not see each other.
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    Trainer(model, arguments, train_dataset=rows, data_collator=collator).train()
    model.save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
