"""Tiny checkpoints to convert."""

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from typer.testing import CliRunner

from cqsa_conversion.cli import app
from tiny import SIZES, randomised


def character_tokenizer(opens=False, chat_template="é{{ messages[0].content }}"):
    """With `opens`, it starts each text with <s>."""
    pieces = [*(chr(code) for code in range(33, 127) if chr(code) != "~"), "Ġ", "Ċ", "<s>", "</s>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="?"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if opens:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 95)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **special)


def save_teacher(folder, quiet_layers=(), dtype=torch.float32, family="llama", shard="1GB", **fields):
    config = AutoConfig.for_model(family, **SIZES | {"num_hidden_layers": 4, "max_position_embeddings": 200} | fields)
    model = randomised(AutoModelForCausalLM.from_config(config))
    for layer in quiet_layers:
        model.model.layers[layer].self_attn.o_proj.weight.data *= 0.01
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    character_tokenizer().save_pretrained(folder)
    return folder


def edit_weights(folder, edit):
    """`edit` changes the dictionary in place."""
    path = folder / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    edit(weights)
    save_file(weights, path, {"format": "pt"})
    return weights


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
