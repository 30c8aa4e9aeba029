"""`generate` by CUDA graphs gives what it gives without them, whatever happens between calls."""

import copy
import gc
import itertools
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache

import hf_cqsa
from hf_cqsa.attention import compiled
from hf_cqsa.compat import CACHE
from hf_cqsa.hybrid import window as local_window
from hf_cqsa.hybrid.replay import pauses, session, step
from hf_cqsa.hybrid.state import state_stores
from simulated_graphs import SimulatedRecording
from tiny import assert_same, hybrid, token_ids

GREEDY = {"max_new_tokens": 9, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def counts(device, monkeypatch):
    """How many steps were recorded and how many replayed."""
    counts = Counter()
    if device.type == "cpu":
        monkeypatch.setattr(step, "Recording", SimulatedRecording)
        monkeypatch.setattr(session, "can_replay_on", lambda *_: True)
        # As one operator, like the kernel; the twin reads its spans on the host.
        monkeypatch.setattr(local_window, "attend", compiled.attend)
    for name, method in (("recorded", "capture"), ("replayed", "replay")):
        original = getattr(step.Recording, method)

        def counting(*args, name=name, original=original, **kwargs):
            counts.update([name])
            return original(*args, **kwargs)

        monkeypatch.setattr(step.Recording, method, counting)
    return counts


def assert_replay_changes_nothing(model, ids, **options):
    actual, expected = (model.generate(ids, disable_compile=off, **GREEDY | options) for off in (False, True))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(actual.logits, expected.logits)
    return actual


@pytest.mark.parametrize("layers", ["mam", "amma", "mm", "a"])
@pytest.mark.parametrize("window", [0, 5])
def test_one_recording_serves_every_length(layers, window, device, counts):
    model = hybrid(device, layers, local_window=window)
    for length in (3, 40, 1, 250):
        ids = token_ids(device, 2, length)
        mask = torch.ones_like(ids)
        mask[0, : length // 3] = 0
        output = assert_replay_changes_nothing(model, ids, attention_mask=mask)
        assert getattr(output, CACHE).get_seq_length() == length + 8
    assert counts == {"recorded": 1, "replayed": 4 * 8 - 1}


@pytest.mark.parametrize(
    "fields",
    [
        {"position_embedding_type": "nope"},
        {"use_qk_norm": True},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}, "max_position_embeddings": 9},
        {"partial_rotary_factor": 0.5, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"intermediate_size": 0, "residual_in_fp32": True, "layers": "mm"},
        {"attn_implementation": "sdpa"},
        {"attn_implementation": "eager"},
        {"num_experts": 4, "experts_implementation": "batched_mm"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_configurations(fields, device, counts):
    assert_replay_changes_nothing(hybrid(device, local_window=3, **fields), token_ids(device, 2, 5))
    assert counts["replayed"] == 7


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"guidance_scale": 2.0}, {"prefill_chunk_size": 1}],
    ids=str,
)
def test_ways_of_generating(options, device, counts):
    ids = token_ids(device, 1, 8)
    mask = torch.tensor([[0, 1, 1, 1, 1, 0, 1, 1]], device=device)
    assert_replay_changes_nothing(hybrid(device, local_window=5), ids, attention_mask=mask, **options)
    assert counts["replayed"] >= 7


@pytest.mark.parametrize("kept_bytes", [0, 2**29])
def test_a_returned_cache_outlives_later_calls(kept_bytes, device, counts, monkeypatch):
    monkeypatch.setattr(session, "KEPT_BYTES", kept_bytes)
    model = hybrid(device, local_window=5)
    first = model.generate(token_ids(device, 1, 7), **GREEDY)
    model.generate(token_ids(device, 1, 7), **GREEDY)
    longer = torch.cat([first.sequences, token_ids(device, 1, 3)], 1)
    continued = model.generate(longer, **{CACHE: getattr(first, CACHE)}, **GREEDY)
    assert_same(continued.logits, model.generate(longer, disable_compile=True, **GREEDY).logits)
    assert counts["recorded"] == (1 if kept_bytes else 3)


def test_changes_between_calls_are_followed(device, counts):
    model, ids = hybrid(device, local_window=5), token_ids(device, 1, 7)
    mixer, seen = model.model.layers[0].mamba, []

    def check(model):
        before = counts["replayed"]
        seen.append(assert_replay_changes_nothing(model, ids).logits[-1])
        assert counts["replayed"] > before
        assert len(seen) == 1 or not torch.allclose(seen[-1], seen[-2])

    check(model)
    mixer.D.data.add_(1)
    check(model)
    mixer.out_proj.weight.data = mixer.out_proj.weight.data * 2
    check(model)
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    check(tuned)
    mixer.in_proj.set_scale("default", 3)
    check(tuned)
    with tuned.disable_adapter():
        check(tuned)
    check(tuned.merge_and_unload())


def test_hooks_and_foreign_modules_run_at_every_step(device, counts):
    class Counting(torch.nn.Module):
        def forward(self, x):
            calls.append(x)
            return x

    model, ids, calls = hybrid(device), token_ids(device, 1, 7), []
    model.generate(ids, **GREEDY)
    mlp = model.model.layers[2].mlp
    with mlp.register_forward_hook(lambda *args: calls.append(args)):
        model.generate(ids, **GREEDY)
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj, Counting())
    model.generate(ids, **GREEDY)
    assert (len(calls), counts["replayed"]) == (18, 7)


def test_hidden_states_are_complete_and_leave_replay_on(device, counts):
    model, ids = hybrid(device), token_ids(device, 1, 7)
    output = model.generate(ids, output_hidden_states=True, **GREEDY)
    assert [len(states) for states in output.hidden_states] == [4] * 9
    assert_replay_changes_nothing(model, ids)
    assert counts["replayed"] == 7


def test_inference_mode_and_back(device, counts):
    model, ids = hybrid(device, local_window=5), token_ids(device, 1, 7)
    for inference in (True, False, True):
        with torch.inference_mode(inference):
            assert_replay_changes_nothing(model, ids)


def test_a_cache_passes_between_modes(device, counts):
    model, ids = hybrid(device, local_window=5), token_ids(device, 1, 7)
    cache = getattr(model(ids[:, :4]), CACHE)
    for inference in (False, True, False):
        expected = model.generate(ids, disable_compile=True, **GREEDY)
        with torch.inference_mode(inference):
            assert_same(model.generate(ids, **{CACHE: cache}, **GREEDY).logits, expected.logits)
        assert not any(store[slot].requires_grad for store, slot in state_stores(cache))
        ids = torch.cat([expected.sequences, ids[:, :2]], 1)


def test_a_cache_that_records_its_past_is_not_replayed(device, counts):
    if not hasattr(DynamicCache, "get_recurrent_states_to_keep"):
        pytest.skip("this release cannot roll a state back")
    model, ids = hybrid(device), token_ids(device, 1, 7)
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()
    assert_same(model.generate(ids, **{CACHE: cache}, **GREEDY).logits, model.generate(ids, **GREEDY).logits)


def test_a_callback_may_switch_an_adapter_off(device, counts):
    def switch(ids, scores):
        tuned.base_model.enable_adapter_layers() if ids.shape[1] < 11 else tuned.base_model.disable_adapter_layers()
        return scores

    tuned = get_peft_model(hybrid(device), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    ids, logits = token_ids(device, 1, 7), []
    for off in (False, True):
        tuned.base_model.enable_adapter_layers()
        logits.append(tuned.generate(ids, logits_processor=[switch], disable_compile=off, **GREEDY).logits)
    assert_same(*logits)
    assert counts["replayed"] == 3


def test_a_prompts_last_single_token_is_no_step(device, counts):
    model = hybrid(device)
    hf_cqsa.enable_streaming(model, segment_tokens=16)
    model.generate(token_ids(device, 1, 17), max_new_tokens=1)
    assert model.model not in session._kept
    model.generate(token_ids(device, 1, 17), max_new_tokens=4)
    assert len(session._kept[model.model]) == counts["recorded"] == 1


def test_dynamic_rope_records_once(device, counts):
    model = hybrid(
        device, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}, max_position_embeddings=9
    )
    for length in (12, 30, 50):
        model.generate(token_ids(device, 1, length), **GREEDY)
    assert counts["recorded"] == 1


def sampling_beside(model, ids, function, watch):
    """Calls `function` while another thread samples, and shows each of its tokens to `watch`."""
    started, done = threading.Event(), threading.Event()

    def on_token(ids, *_, **__):
        started.set()
        watch(done)
        return torch.full((len(ids),), done.is_set(), device=ids.device)

    options = {"do_sample": True, "max_new_tokens": 10**4, "disable_compile": True, "stopping_criteria": [on_token]}
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(model.generate, ids, **options, output_hidden_states=True, return_dict_in_generate=True)
        try:
            assert started.wait(60)
            function()
        finally:
            done.set()
        sampling.result()


def test_no_thread_samples_during_a_capture(device, counts, monkeypatch):
    model, ids, events, begin = hybrid(device), token_ids(device, 1, 4), [], step.Recording._begin

    def slow_begin(recording):
        events.append("capture")
        time.sleep(0.1)
        begin(recording)
        events.append("capture")

    monkeypatch.setattr(step.Recording, "_begin", slow_begin)
    sampling_beside(model, ids, lambda: assert_replay_changes_nothing(model, ids), lambda _: events.append("token"))
    assert [kind for kind, _ in itertools.groupby(events)] == ["token", "capture", "token"] and counts["replayed"] == 7


def test_a_thread_that_cannot_pause_costs_only_the_graphs(device, counts, monkeypatch):
    monkeypatch.setattr(pauses, "PATIENCE_SECONDS", 0.05)
    model, ids = hybrid(device), token_ids(device, 1, 4)
    sampling_beside(model, ids, lambda: assert_replay_changes_nothing(model, ids), lambda done: done.wait())
    assert not counts
    assert_replay_changes_nothing(model, ids)
    assert counts["recorded"] == 1


def test_decoding_goes_on_if_a_capture_runs_out_of_memory(device, counts, monkeypatch):
    def gap(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(step.Recording, "gap", gap)
    assert_replay_changes_nothing(hybrid(device, local_window=5), token_ids(device, 1, 7))
    assert counts == {"recorded": 1}


def test_recordings_are_bounded_and_go_with_the_model(device, counts):
    model = hybrid(device)
    for batch in range(1, 7):
        model.generate(token_ids(device, batch, 4), **GREEDY)
    assert len(session._kept[model.model]) == session.KEPT_STEPS
    assert_replay_changes_nothing(copy.deepcopy(model), token_ids(device, 6, 4))
    assert model.float().model not in session._kept
    model.generate(token_ids(device, 1, 4), **GREEDY)
    weight = weakref.ref(model.model.layers[1].self_attn.q_proj.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
class TestOnAGpu:
    def test_autocast_frees_nothing_that_a_graph_reads(self, device, counts):
        model, ids = hybrid(device, local_window=5), token_ids(device, 1, 7)
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                assert_replay_changes_nothing(model, ids)
            litter = [torch.full((size,), torch.nan, device=device) for size in range(100, 9000, 100)]
        assert counts["recorded"] == 1 and litter

    def test_a_recording_survives_the_end_of_others_and_of_the_workspaces(self, device, counts):
        model = hybrid(device, hidden_size=1024, intermediate_size=8192)
        prompts = [token_ids(device, batch, 4) for batch in range(2, 8)]
        expected = [model.generate(ids, **GREEDY).logits for ids in prompts]
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        litter = torch.ones(2**26, device=device)
        torch.testing.assert_close(model.generate(prompts[2], **GREEDY).logits, expected[2], atol=0, rtol=0)
        assert counts["recorded"] == 6 and (litter == 1).all()

    def test_experts_replay_by_default(self, device, counts):
        assert_replay_changes_nothing(hybrid(device, num_experts=4), token_ids(device, 2, 7))
        assert counts["replayed"] == 7

    def test_sampling_draws_the_same_tokens(self, device, counts):
        model, ids, drawn = hybrid(device), token_ids(device, 2, 7), []
        for off in (False, False, True):
            torch.manual_seed(3)
            drawn.append(model.generate(ids, do_sample=True, max_new_tokens=12, disable_compile=off).tolist())
        assert drawn[0] == drawn[1] == drawn[2]

    def test_threads_share_a_model_while_one_samples(self, device, counts):
        model, prompts = hybrid(device, local_window=5), [token_ids(device, 1 + n % 6, 5 + n) for n in range(24)]
        expected = [model.generate(ids, disable_compile=True, **GREEDY).logits for ids in prompts]

        def run(ids):
            model.generate(ids, do_sample=True, max_new_tokens=9, disable_compile=True)
            return model.generate(ids, **GREEDY).logits

        with ThreadPoolExecutor(3) as pool:
            assert_same(list(pool.map(run, prompts)), expected)

    def test_many_calls_take_no_more_memory(self, device, counts):
        model, reserved = hybrid(device, local_window=5), []
        for _ in range(3):
            for batch in range(1, 13):
                model.generate(token_ids(device, batch, 30), **GREEDY)
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[2] <= reserved[1] + 2**21
