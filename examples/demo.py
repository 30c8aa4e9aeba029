"""Converts a Llama, asks the hybrid about a long text, and compares its cache with the teacher's."""

import random
import subprocess
import sys
import tempfile

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from cqsa_conversion.evaluation.measures import cache_bytes
from hf_cqsa.compat import CACHE

FACT = "The phone number of the lighthouse is 48213."
QUESTION = "What is the phone number of the lighthouse?"


def harbour_log(days: int) -> str:
    """A made-up log with one fact a third of the way in."""
    rng = random.Random(0)
    weather = ["Fog lay on the water", "The sky was clear", "Rain fell until noon", "A cold wind blew", "It was calm"]
    ships = ["a trawler", "the mail boat", "a sailing yacht", "an old barge", "a coastal steamer", "the pilot's launch"]
    cargo = ["salt", "timber", "herring", "coal", "wool", "apples", "rope", "bricks", "barley"]
    entries = [
        f"{rng.choice(weather)}, and {rng.choice(ships)} came in with {rng.choice(cargo)} and {rng.choice(cargo)}."
        for _ in range(days)
    ]
    entries.insert(days // 3, FACT)
    return " ".join(entries)


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct", days: int = 180):
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    with tempfile.TemporaryDirectory() as path:
        # The same as: hf-cqsa convert SOURCE OUT --tokens 0 --trials 0
        subprocess.run(
            [sys.executable, "-m", "cqsa_conversion.cli", "convert", source, path, "--tokens", "0", "--trials", "0"],
            check=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(path)
        chat = [{"role": "user", "content": f"{harbour_log(days)}\n\n{QUESTION}"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
        length = prompt["input_ids"].shape[1]
        print(f"\nA text of {length:,} tokens says: {FACT}\nQuestion: {QUESTION}")
        for name, location in (("Hybrid", path), ("Teacher", source)):
            model = AutoModelForCausalLM.from_pretrained(location, attn_implementation="cqsa", dtype=dtype).to(device)
            cache = DynamicCache(config=model.config)
            output = model.generate(**prompt, max_new_tokens=24, do_sample=False, **{CACHE: cache})
            answer = tokenizer.decode(output[0, length:], skip_special_tokens=True)
            print(f"{name} (cache {cache_bytes(cache) / 2**20:.1f} MiB): {answer}")


if __name__ == "__main__":
    typer.run(main)
