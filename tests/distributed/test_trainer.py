"""Trainer on several ranks, against Trainer in one process. As a script, this is what `accelerate launch` runs."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig, PartialState
from packaging.version import Version
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, default_data_collator

import hf_cqsa
import ranks
from data_parallel import accelerate_on, whole
from tiny import assert_same, hybrid, token_ids

FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def new_model(**fields):
    torch.manual_seed(0)
    return hybrid(local_window=3, **fields).train()


def rows(lengths):
    torch.manual_seed(1)
    return [dict.fromkeys(("input_ids", "labels"), token_ids("cpu", length)) for length in lengths]


def packed_and_padded_rows():
    made, places = rows([24] * 4), torch.arange(24)
    for index, row in enumerate(made):
        real = (places >= 2 * index) & (places < 24 - 3 * index)
        labels = row["labels"].masked_fill(~(real & real.roll(1)), -100)
        row.update(attention_mask=real.long(), position_ids=places % (10 + index), labels=labels)
    return made


def trained(model, data, device, data_ranks=1, **arguments):
    """Two steps of two rows: the weights, the losses, and the trainer."""
    defaults = {"optim": "sgd", "learning_rate": 0.3, "per_device_train_batch_size": 1, "logging_steps": 1}
    defaults |= {"gradient_accumulation_steps": 2 // data_ranks, "num_train_epochs": 1, "per_device_eval_batch_size": 1}
    defaults |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    with tempfile.TemporaryDirectory() as folder:
        on_cpu = device == "cpu" and "fsdp" not in arguments
        trainer = Trainer(model, TrainingArguments(folder, use_cpu=on_cpu, **defaults | arguments), train_dataset=data)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    losses.append(trainer.evaluate(data[-1:] * 2)["eval_loss"])
    weights = {name: whole(weight).cpu() for name, weight in model.state_dict().items()}
    return weights, torch.tensor(losses), trainer


# On two ranks, one is streamed and the other is not, or they have different numbers of segments.
UNEVEN = (30, 5, 17, 26)


def streamed_under_ddp(device):
    model = hf_cqsa.enable_streaming(new_model(), segment_tokens=8)
    return trained(model, rows(UNEVEN), device, dist.get_world_size() if dist.is_initialized() else 1)[:2]


def streamed_under_fsdp(device):
    with accelerate_on(device):
        model = hf_cqsa.enable_streaming(new_model(), segment_tokens=8)
        result = trained(model, rows(UNEVEN), device, dist.get_world_size(), **FSDP)[:2]
    assert isinstance(model, FSDPModule)
    return result


@pytest.fixture(scope="module")
def one_process():
    return trained(new_model(), rows(UNEVEN), "cpu")[:2]


@pytest.mark.slow
def test_ddp_under_accelerate_launch(one_process, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    # --multi_gpu only starts the processes. With use_cpu=True they meet on gloo.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port, __file__, tmp_path / "result"]
    environment = os.environ | ranks.environment()
    subprocess.run(command, env=environment, check=True, timeout=ranks.TEST_SECONDS)
    assert_same(pickle.loads((tmp_path / "result").read_bytes()), one_process)


def test_fsdp(one_process):
    assert_same(ranks.run(2, streamed_under_fsdp, "cpu")[0], one_process)


def loaded_in_bf16(device, folder):
    """Without mixed precision, and with it."""
    results = []
    for mixed in (False, True):
        with accelerate_on(device):
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
            hf_cqsa.enable_streaming(model if mixed else hf_cqsa.shard_mixers(model), segment_tokens=8)
            with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
                results.append(trained(model, rows(UNEVEN), device, dist.get_world_size(), bf16=mixed, **FSDP)[:2])
    return results


def assert_trained_in_bf16(results, one_process):
    start = new_model()
    for weights, losses in results:
        torch.testing.assert_close(losses, one_process[1], atol=0, rtol=2**-6)  # two steps of bf16's grid
        for name in ("model.layers.0.mamba.dt_bias", "model.layers.0.mamba.A_log", "model.layers.2.mamba.D"):
            moved, expected = (each[name] - start.state_dict()[name] for each in (weights, one_process[0]))
            assert weights[name].dtype == torch.float32 and torch.cosine_similarity(moved, expected, 0) > 0.99


def test_fsdp_takes_a_hybrid_in_bf16(one_process, tmp_path):
    new_model().save_pretrained(tmp_path)
    assert_trained_in_bf16(ranks.run(2, loaded_in_bf16, "cpu", tmp_path)[0], one_process)


def with_context_parallelism(data_ranks):
    with accelerate_on("cpu"):
        model, data = new_model(num_experts=4, router_aux_loss_coef=0.5), packed_and_padded_rows()
        model.set_attn_implementation("sdpa")
        config = ParallelismConfig(cp_size=2, dp_shard_size=data_ranks)
        result = trained(model, data, "cpu", data_ranks, parallelism_config=config, gradient_checkpointing=True, **FSDP)
        # Outside Trainer's steps a call is whole, and accelerate's hooks must not cost it its mask.
        with torch.no_grad():
            return *result[:2], model(**default_data_collator(data)).loss


@pytest.mark.skipif(Version(accelerate.__version__) < Version("1.16"), reason="it refuses every recurrent layer")
@pytest.mark.parametrize("data_ranks", [1, 2])
def test_context_parallelism(data_ranks):
    model, data = new_model(num_experts=4, router_aux_loss_coef=0.5), packed_and_padded_rows()
    weights, losses, _ = trained(model, data, "cpu")
    expected = weights, losses, model(**default_data_collator(data)).loss.detach()
    assert_same(ranks.run(2 * data_ranks, with_context_parallelism, data_ranks)[0], expected)


def every_way(device, folder):
    return streamed_under_ddp(device), streamed_under_fsdp(device), loaded_in_bf16(device, folder)


@pytest.mark.gpu
def test_on_nccl(one_process, tmp_path):
    new_model().save_pretrained(tmp_path)
    *in_fp32, in_bf16 = ranks.run_on_gpu(every_way, "cuda", tmp_path)[0]
    assert_same(in_fp32, [one_process] * 2)
    assert_trained_in_bf16(in_bf16, one_process)


if __name__ == "__main__":
    PartialState(cpu=True)
    outcome = streamed_under_ddp("cpu")
    if dist.get_rank() == 1:
        Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
    dist.destroy_process_group()
