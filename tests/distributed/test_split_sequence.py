"""One sequence through a hybrid on several ranks, against one process."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.parallel import DistributedDataParallel
from transformers import DynamicCache

import hf_cqsa
import ranks
from data_parallel import gradients, sharded, step_of_one_process, world_mesh
from hf_cqsa.streaming import room
from oracles import assert_accurate
from streaming_cases import build, loss_and_gradients
from tiny import assert_same, hybrid, hybrid_config, token_ids


def mean_over_ranks(step):
    loss, by_name = step
    tensors = [loss.detach().clone(), *by_name.values()]
    for x in tensors:
        dist.all_reduce(x)
        x /= dist.get_world_size()
    return tensors[0], by_name


def slowly_decaying(device, **fields):
    """At the usual rates a state would not outlive a stretch."""
    model = hybrid(device, **fields).train()
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):
            weight.data.uniform_(-3, 0)
        elif name.endswith("A_log"):
            weight.data.uniform_(-4, 0)
    return model


def assert_same_step(model, **batch):
    whole = loss_and_gradients(model, **batch)
    assert_same(mean_over_ranks(loss_and_gradients(model, **hf_cqsa.split_sequence(model, batch))), whole)


def random_case(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    fields = {
        "layers": draw.choice(["mam", "am", "mma", "mm"]),
        "local_window": draw.choice([0, 1, 3, 20]),
        "local_sinks": draw.choice([0, 2, 7]),
        "mamba_d_conv": draw.choice([2, 4]),
        "num_experts": draw.choice([1, 4]),
    }
    model = slowly_decaying(device, **fields, router_aux_loss_coef=0.5)
    if draw.random() < 0.4:
        model.gradient_checkpointing_enable()
    rows, length = draw.choice([1, 2, 3]), draw.choice([4, 8, 13, 24, 48, 61])
    batch = {"input_ids": token_ids(device, rows, length)}
    real = torch.ones(rows, length, dtype=torch.bool)
    if draw.random() < 0.6:
        real = torch.rand(rows, length) < 0.8
        for row in real:  # a gap that can swallow whole stretches, at either end or in between
            start = draw.choice([0, length // 4, length // 2])
            row[start : start + length // 2 + 1] = False
        real[0, length // 2 :][:2] = True
        batch["attention_mask"] = real.long().to(device)
    starts = torch.rand(rows, length) < draw.choice([0.05, 0.3])
    starts[:, 0] = starts[0, length // 2] = True
    places = torch.arange(length).expand(rows, length)
    packing = {
        "position_ids": places - (places * starts).cummax(1).values,
        "seq_idx": starts.cumsum(1),
        "cu_seq_lens_q": torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([rows * length])]),
    }
    if name := draw.choice([None, *packing]):
        batch[name] = packing[name].to(device)
    # What a padding token predicts is arbitrary.
    predicted = real & real.roll(1, 1)
    return model, batch | {"labels": batch["input_ids"].masked_fill(~predicted.to(device), -100)}


def random_cases(seeds, device):
    for seed in seeds:
        with ranks.noting(seed):
            model, batch = random_case(seed, device)
            assert_same_step(model, **batch)


@pytest.mark.parametrize(("size", "seeds"), [(2, range(10)), (3, range(10, 16)), (4, range(16, 20))], ids=str)
def test_loss_and_gradients_are_those_of_one_process(size, seeds):
    ranks.run(size, random_cases, seeds, "cpu")


def options(device):
    ids = token_ids(device, 2, 40)
    batch = {"input_ids": ids, "labels": ids}
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}
    for fields in ({"attention_dropout": 0.3}, {"position_embedding_type": "nope"}, dynamic | {"local_window": 3}):
        with ranks.noting(fields):
            assert_same_step(slowly_decaying(device, **fields), **batch)
    model = slowly_decaying(device, local_window=3, num_experts=4)
    assert_same_step(model, **batch, num_items_in_batch=200)
    assert_same_step(model, inputs_embeds=torch.randn(2, 40, 48).to(device), labels=ids)
    lora = LoraConfig(target_modules=["q_proj", "in_proj"], init_lora_weights=False)
    assert_same_step(get_peft_model(copy.deepcopy(model), lora), **batch)
    with torch.no_grad():
        part = hf_cqsa.split_sequence(model, {"input_ids": ids, "output_hidden_states": True})
        split, whole = model(**part), model(ids, output_hidden_states=True)
        cut = part["cqsa_stretches"].cut
        assert_same([split.logits, *split.hidden_states], [cut(x) for x in (whole.logits, *whole.hidden_states)])


def half_precision(device):
    model, ids = slowly_decaying(device, local_window=3), token_ids(device, 1, 300)
    batch = {"input_ids": ids, "labels": ids}
    exact = loss_and_gradients(copy.deepcopy(model).double(), **batch)[1]
    with torch.autocast(device, torch.bfloat16):
        whole = loss_and_gradients(model, **batch)[1]
        split = mean_over_ranks(loss_and_gradients(model, **hf_cqsa.split_sequence(model, batch)))[1]
    flat = (torch.cat([x.flatten() for x in each.values()]) for each in (split, whole, exact))
    assert_accurate(*flat, torch.bfloat16, 2)


def in_pytorchs_context(device):
    """It cuts the tensors in place, and leaves the labels unshifted and seq_idx whole."""
    model, mesh = slowly_decaying(device, local_window=3), world_mesh(device)
    model.set_attn_implementation("sdpa")
    # Later releases take a length that does not pair up, and then give each rank one stretch.
    for length in (24, 26) if torch.__version__ >= "2.13" and device == "cpu" else (24,):
        ids, seq_idx = token_ids(device, 2, length), torch.arange(length, device=device).expand(2, -1) // 9
        batch = {"input_ids": ids, "labels": ids.clone()}
        whole = loss_and_gradients(model, **batch, seq_idx=seq_idx)
        with context_parallel(mesh, buffers=list(batch.values()), buffer_seq_dims=[1, 1]):
            assert_same(mean_over_ranks(loss_and_gradients(model, **batch, seq_idx=seq_idx)), whole)


def under_ddp_and_fsdp(device):
    model, ids, mesh = slowly_decaying(device, local_window=3), token_ids(device, 2, 30), world_mesh(device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    batch, (first, second) = {"input_ids": ids, "labels": ids}, (copy.deepcopy(model) for _ in range(2))
    expected = step_of_one_process(model, [batch] * mesh.size())[1]
    for parallel in (DistributedDataParallel(first), sharded(hf_cqsa.shard_mixers(second, mesh=mesh), mesh)):
        parallel(**hf_cqsa.split_sequence(parallel, batch)).loss.backward()
        assert_same(gradients(parallel), expected)


@pytest.mark.parametrize("check", [options, half_precision, in_pytorchs_context, under_ddp_and_fsdp])
def test_on_two_ranks(check):
    ranks.run(2, check, "cpu")


def on_nccl():
    random_cases(range(4), "cuda")
    for check in (half_precision, in_pytorchs_context, under_ddp_and_fsdp):
        check("cuda")


@pytest.mark.gpu
def test_on_nccl():
    ranks.run_on_gpu(on_nccl)


def exchanged_bytes():
    """Of floating-point tensors, for two lengths."""
    model, totals = hybrid(layers="mm", local_window=3), []
    for length in (16, 160):
        ids = token_ids("cpu", 1, length)
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            mock.patch.object(dist, "reduce_scatter", wraps=dist.reduce_scatter) as scatter,
        ):
            model(**hf_cqsa.split_sequence(model, {"input_ids": ids, "labels": ids})).loss.backward()
        own = [call.args[1] for call in gather.call_args_list] + [call.args[0] for call in scatter.call_args_list]
        totals.append([x.nbytes for x in own if x.is_floating_point()])
    return totals


def test_recurrent_layers_exchange_only_their_states():
    short, long = ranks.run(2, exchanged_bytes)[0]
    assert short == long and len(short) == 2 * 3 * 2  # layers, states, passes


def refusals():
    model, ids, odd = hybrid(), token_ids("cpu", 1, 16), dist.get_rank()
    part = hf_cqsa.split_sequence(model, {"input_ids": ids})
    tuned = get_peft_model(hybrid(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    refused = {
        "for a cache": lambda: model(**part, past_key_values=DynamicCache(config=model.config)),
        "use_cache": lambda: model(**part, use_cache=True),
        "logits_to_keep": lambda: model(**part, logits_to_keep=1),
        "only a 2D": lambda: model(**part, attention_mask=torch.ones(1, 1, 8, 8)),
        "output_attentions": lambda: model(**part, output_attentions=True),
        "streaming is enabled": lambda: hf_cqsa.enable_streaming(hybrid())(**part),
        "prompt tuning": lambda: tuned(**part),
        "last token": lambda: hf_cqsa.CQSAHybridForSequenceClassification(hybrid_config())(**part),
        "disagree on input_ids": lambda: hf_cqsa.split_sequence(model, {"input_ids": ids.roll(odd)}),
        "disagree on the keywords": lambda: model(**part, labels=part["input_ids"] if odd else None),
        "must be .batch, 16 tokens": lambda: hf_cqsa.split_sequence(model, {"input_ids": ids, "labels": ids[:, 1:]}),
        "needs a whole batch": lambda: hf_cqsa.split_sequence(model, part),
    }
    for reason, call in refused.items():
        with pytest.raises((ValueError, NotImplementedError), match=reason):
            call()


def test_what_cannot_be_split_is_refused():
    ranks.run(2, refusals)
    with pytest.raises(ValueError, match="init_process_group"):
        hf_cqsa.split_sequence(hybrid(), {"input_ids": token_ids("cpu", 1, 16)})
    with pytest.raises(TypeError, match="Only hybrids"):
        hf_cqsa.split_sequence(build("llama"), {"input_ids": token_ids("cpu", 1, 16)})


def with_a_count_and_an_ignored_id():
    model, ids = slowly_decaying("cpu"), token_ids("cpu", 1, 13)
    assert_same_step(model, input_ids=ids, labels=ids, ignore_index=int(ids[0, 3]))
    part = hf_cqsa.split_sequence(model, {"input_ids": ids, "num_items_in_batch": torch.tensor(140_001)})
    with pytest.raises(TypeError, match="return_tensors"):
        hf_cqsa.split_sequence(model, {"input_ids": ids.tolist()})
    with mock.patch("psutil.virtual_memory", lambda: mock.Mock(available=1000)):
        return part["num_items_in_batch"], room.host_room()


def test_what_a_rank_gets_of_the_count_and_of_the_host():
    for count, host_bytes in ranks.run(2, with_a_count_and_an_ignored_id):
        assert type(count) is float and (count, host_bytes) == (70_000.5, 500 * 7 // 8)
