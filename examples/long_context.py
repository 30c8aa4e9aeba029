"""Asks a stock chat model about a long document, with attention under a memory budget."""

from pathlib import Path

import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_cqsa


def main(model_name: str, document: Path, question: str, memory_budget: str = "2GiB", new_tokens: int = 64):
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, attn_implementation="cqsa", device_map="auto")
    # This bounds attention alone. If the cache or the activations do not fit, call hf_cqsa.enable_streaming too.
    hf_cqsa.set_memory_budget(model, memory_budget)

    chat = [{"role": "user", "content": f"{document.read_text(encoding='utf-8-sig')}\n\n{question}"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False)
    print(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    typer.run(main)
