"""Models with random weights, their `generate` and their LoRA step."""

import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BambaConfig, LlamaConfig

from cqsa_conversion.text.writing import EachToken
from hf_cqsa import CQSAHybridConfig

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
# Where real weights or a tokenizer are needed.
SOURCE = os.environ.get("SOURCE", "HuggingFaceTB/SmolLM2-135M")
LLAMA_8B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**18,
    "eos_token_id": None,
    "pad_token_id": 0,
}
SMOLLM2_135M = LLAMA_8B | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
# Those that its conversion without training chooses.
KEPT_LAYERS = [2, 15, 17, 18, 20, 21, 23]
SMOLLM2_360M = SMOLLM2_135M | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}
MIXERS = {"mamba_n_heads": 32, "mamba_d_head": 128, "mamba_d_state": 128, "mamba_n_groups": 8}
CONFIGS = {
    "hybrid": lambda: CQSAHybridConfig(**LLAMA_8B, **MIXERS),
    "window": lambda: CQSAHybridConfig(**LLAMA_8B, **MIXERS, local_window=64),
    "bamba": lambda: BambaConfig(**LLAMA_8B, **MIXERS, mamba_expand=1, attn_layer_indices=[7, 15, 23, 31]),
    "llama": lambda: LlamaConfig(**LLAMA_8B),
}


def build(config, auto=AutoModelForCausalLM):
    torch.cuda.empty_cache()
    with torch.device(DEVICE):
        return auto.from_config(config, dtype=DTYPE).eval()


def prompt(tokens, batch=1):
    return torch.randint(1, 1000, (batch, tokens), device=DEVICE)


def timed_generate(model, ids, new_tokens=24, **options):
    """Seconds to the first token, and the mean of the milliseconds for each later one."""
    events = []

    def mark(_=None):
        """Notes when a token is ready, without making the host wait for it."""
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    torch.cuda.synchronize()
    mark()
    model.generate(ids, max_new_tokens=new_tokens, stopping_criteria=[EachToken(mark)], **options)
    torch.cuda.synchronize()
    start, first, last = events[0], events[1], events[-1]
    return start.elapsed_time(first) / 1e3, first.elapsed_time(last) / max(new_tokens - 1, 1)


def with_lora(model):
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).train()
    model.gradient_checkpointing_enable()
    return model


def training_step(model):
    """A function from token ids to one AdamW step, under autocast as Trainer(bf16=True) sets it."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    def step(ids):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
