"""When a call streams, what it may take, and what is refused."""

import copy
import gc
import pickle
import random
import runpy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, LlamaConfig
from typer.testing import CliRunner

import hf_cqsa
from cqsa_conversion.cli import app
from hf_cqsa.compat import CACHE
from hf_cqsa.streaming import host, room, routes
from hf_cqsa.streaming.footprint import Footprint
from hf_cqsa.streaming.planner import GIB, Job, Mode, plan_stream
from probes import peak_bytes
from streaming_cases import build, loss_and_gradients, pair
from tiny import SIZES, assert_same, token_ids, word_tokenizer

LLAMA_8B = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)


def test_a_hybrid_streams_by_itself_only_when_a_call_would_not_fit(monkeypatch, stream_plans):
    model, ids = build("window"), token_ids("cpu", 1, 1500)
    monkeypatch.setattr(routes, "SURELY_FITS", 0)
    whole = loss_and_gradients(model, input_ids=ids, labels=ids)
    assert not stream_plans()
    monkeypatch.setattr(room, "device_room", lambda *_: 2**23)
    assert_same(loss_and_gradients(model, input_ids=ids, labels=ids), whole)
    assert len(stream_plans()[0].segments()) > 1
    assert len(model(ids, output_hidden_states=True).hidden_states) == 5, "what cannot be streamed is tried whole"


def test_a_call_that_fits_keeps_its_graph(monkeypatch):
    model, ids = hf_cqsa.enable_streaming(build("llama")), token_ids("cpu", 1, 300)
    tuned = get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert tuned(ids, labels=ids).loss.requires_grad
    monkeypatch.setattr(routes, "SURELY_FITS", 0)
    frozen = build("hybrid").requires_grad_(False)
    frozen.enable_input_require_grads()
    assert frozen(ids).logits.requires_grad


def test_a_replica_runs_whole():
    model, ids = build("hybrid"), token_ids("cpu", 1, 300)
    replica = model._replicate_for_data_parallel()
    replica.model = model.model._replicate_for_data_parallel()
    assert_same(replica(ids).logits, model(ids).logits)


def test_many_short_rows_keep_to_the_cap():
    model, ids = hf_cqsa.enable_streaming(build("llama", vocab_size=8000), "64MiB"), token_ids("cpu", 16, 256)
    assert peak_bytes(lambda: model(ids, labels=ids).loss.backward(), ids.device)[0] < 2**26


@pytest.mark.parametrize("family", ["llama", "gemma2", "window"])
@pytest.mark.slow
def test_kept_graphs_keep_to_the_cap(family, stream_plans):
    model, ids = hf_cqsa.enable_streaming(build(family, hidden_size=256), "20MiB"), token_ids("cpu", 1, 3000)
    peak = peak_bytes(lambda: model(ids, labels=ids).loss.backward(), ids.device)[0]
    (plan,) = stream_plans()
    assert 2 < plan.kept_segments < len(plan.segments())
    assert 0.85 * plan.device_bytes < peak < 20 * 2**20 - model.get_memory_footprint()


def test_the_loss_holds_few_logits(device):
    model, ids = build("llama", device, vocab_size=20_000), token_ids(device, 1, 1500)
    model(ids[:, :9], labels=ids[:, :9]).loss.backward()
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    hf_cqsa.enable_streaming(model, device_memory=held + 2**26)
    peak, output = peak_bytes(lambda: (output := model(ids, labels=ids), output.loss.backward())[0], device)
    assert peak < 2**26 < 1500 * 20_000 * 4
    for use in (lambda logits: logits.shape, lambda logits: logits[0], torch.argmax):
        with pytest.raises(AttributeError, match="without labels"):
            use(output.logits)
    with pytest.raises(MemoryError, match="logits_to_keep"):
        model(ids)
    assert model(ids, logits_to_keep=3).logits.shape == (1, 3, 20_000)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "window"])
def test_device_memory_does_not_grow_with_length(family, stream_plans):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128, "num_attention_heads": 8}
    model = build(family, "cuda", **sizes, num_key_value_heads=8).bfloat16()
    model(token_ids("cuda", 1, 9), labels=token_ids("cuda", 1, 9)).loss.backward()
    hf_cqsa.enable_streaming(model, device_memory=torch.cuda.memory_allocated() + GIB)
    for length in (2**15, 2**17 + 77):
        ids = token_ids("cuda", 1, length)
        peak = peak_bytes(lambda ids=ids: model(ids, labels=ids).loss.backward(), ids.device)[0]
        assert stream_plans()[-1].device_bytes / 2 < peak < GIB
        assert peak_bytes(lambda ids=ids: model.generate(ids, max_new_tokens=4), ids.device)[0] < GIB
    assert all(plan.host_bytes for plan in stream_plans()[2:])
    gc.collect()
    assert host.reusable_bytes() >= stream_plans()[2].host_bytes // 2


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_stays_within_its_room(seed):
    rng = random.Random(seed)
    job = Job(Footprint.of(LLAMA_8B, 2, 2), rng.choice(list(Mode)), rng.randint(1, 2), rng.randint(1, 2**19), loss=True)
    near, far = rng.randint(3, 70) * GIB, 500 * GIB
    plan = plan_stream(job, near, far)
    assert plan.device_bytes <= near and plan.host_bytes <= far and plan.estimated_seconds > 0
    assert sum(map(len, plan.segments())) == job.length


def test_too_little_memory_is_refused_before_starting(monkeypatch):
    model, ids = build("llama"), token_ids("cpu", 1, 20_000)
    model.model.embed_tokens.forward = lambda *_: pytest.fail("it started")
    with pytest.raises(ValueError, match="includes the weights"):
        hf_cqsa.enable_streaming(model, device_memory="1KiB")
    with pytest.raises(MemoryError, match="Raise device_memory"):
        hf_cqsa.enable_streaming(model, device_memory=4 * model.num_parameters() + 9999)(ids, labels=ids)
    monkeypatch.setattr(room, "host_room", lambda: 2**20)
    with pytest.raises(MemoryError, match=r"keeps [\d.]+ GiB on the host, where [\d.]+ GiB are free"):
        hf_cqsa.enable_streaming(model, device_memory="8MiB")(ids, labels=ids)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("gpt_neox", {}, "not known to stream"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}, "dynamic"),
        ("llama", {"is_causal": False}, "both directions"),
    ],
)
def test_a_model_that_would_not_be_exact_is_refused(family, fields, message):
    config = AutoConfig.for_model(family, **SIZES, num_hidden_layers=1, **fields)
    with pytest.raises(ValueError, match=message):
        hf_cqsa.enable_streaming(AutoModelForCausalLM.from_config(config))


def test_a_call_that_would_not_be_exact_is_refused():
    model, ids = pair(build("llama"))[0], token_ids("cpu", 1, 20)
    for message, arguments in {
        "output_hidden_states": {"output_hidden_states": True},
        "2D attention_mask": {"attention_mask": torch.ones(1, 1, 20, 20, dtype=torch.bool)},
        "with gradients": {CACHE: DynamicCache(config=model.config)},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(ids, **arguments)
    tuned = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2]))
    with pytest.raises(ValueError, match="activated LoRA"):
        tuned(ids)
    with model.model.layers[0].register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="hooks"):
        model(ids)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="cqsa"):
        model(ids)


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_a_copy_streams_with_its_own_weights_and_a_save_is_plain(family, tmp_path, stream_plans):
    (streamed, whole), ids = pair(build(family)), token_ids("cpu", 1, 20)
    copies = [copy.deepcopy(streamed), pickle.loads(pickle.dumps(streamed))]
    streamed.save_pretrained(tmp_path)
    streamed.model.norm.weight.data.zero_()
    for model in (*copies, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_same(model(ids, labels=ids).loss, whole(ids, labels=ids).loss)
    assert len(stream_plans()) == 2


def test_the_example(tmp_path, stream_plans):
    build("window").save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "book.txt").write_text(" ".join(map(str, token_ids("cpu", 3000).tolist())))
    main = runpy.run_path(Path(__file__).parents[2] / "examples/long_finetune.py")["main"]
    cap = 2**23 + (torch.cuda.memory_allocated() + 2**27 if torch.cuda.is_available() else 0)
    main(str(tmp_path), tmp_path / "book.txt", tmp_path / "adapter", cap, steps=1)
    assert all(weight.any() for weight in load_file(tmp_path / "adapter/adapter_model.safetensors").values())
    assert torch.cuda.is_available() or len(stream_plans()[0].segments()) > 1


def test_the_plan_command(tmp_path):
    LLAMA_8B.save_pretrained(tmp_path)
    command = ["plan", str(tmp_path), "--tokens", "262144", "--device-memory", "24GiB"]
    prompt, step, short = (
        CliRunner().invoke(app, command + more)
        for more in (["--host-memory", "1000GiB"], ["--train", "--host-memory", "1000GiB"], ["--host-memory", "1GiB"])
    )
    near, far = (
        [float(run.output.split(name)[1].split()[0]) for run in (prompt, step)]
        for name in ("Device memory:", "Host memory:")
    )
    assert all(15 < each <= 24 for each in near)
    # 32 GiB of keys and values, and twice that for their gradients.
    assert 23 < far[0] < 32 and far[1] > 87
    assert "to pin the host memory" in step.output
    assert short.exit_code == 1 and "on the host" in short.output
