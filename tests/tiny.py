"""Tiny models whose every weight matters."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

from hf_cqsa import CQSAHybridConfig, CQSAHybridForCausalLM

SIZES = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e3,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
KINDS = {"a": "full_attention", "m": "linear_attention"}


def randomised(model):
    """No zero biases and no unit norms, which would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.12)
    return model.eval()


def hybrid_config(layers="mam", **fields):
    mamba = {"mamba_n_heads": 6, "mamba_d_head": 8, "mamba_d_state": 12, "mamba_n_groups": 2, "local_sinks": 2}
    pattern = {"num_hidden_layers": len(layers), "layer_types": [KINDS[kind] for kind in layers]}
    return CQSAHybridConfig(**SIZES | mamba | pattern | fields)


def hybrid(device="cpu", layers="mam", **fields):
    return randomised(CQSAHybridForCausalLM(hybrid_config(layers, **fields))).to(device)


def token_ids(device, *shape):
    return torch.randint(1, SIZES["vocab_size"], shape).to(device)


def word_tokenizer():
    """Its words are the token ids, written out."""
    tokenizer = Tokenizer(models.WordLevel({"_": 0} | {str(n): n for n in range(1, SIZES["vocab_size"])}, "_"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_", eos_token="_", padding_side="left")


def assert_same(actual, expected):
    """Equal up to the fp32 rounding of a few layers."""
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


def train(model, rows, folder, device, resume=None, **arguments):
    defaults = {"learning_rate": 1e-2, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, use_cpu=device.type == "cpu", **defaults | arguments)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume and str(resume))
    return trainer
