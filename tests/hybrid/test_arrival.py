"""The same answer however the tokens arrive."""

import copy
import itertools
import random

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache

from cqsa_conversion.evaluation.measures import cache_bytes
from hf_cqsa import enable_streaming
from hf_cqsa.compat import CACHE
from hf_cqsa.streaming.cache import GrowingLayer
from probes import peak_bytes
from tiny import assert_same, hybrid, token_ids

GREEDY = {"max_new_tokens": 7, "do_sample": False, "disable_compile": True}


@pytest.fixture(params=[0, 5], ids=["pure", "window"])
def model(request, device):
    with torch.no_grad():
        yield hybrid(device, local_window=request.param)


def padded_rows(device, length=30):
    mask = torch.ones(4, length, dtype=torch.long, device=device)
    mask[1, :7] = mask[2, -9:] = mask[3, 1:3] = mask[3, 12:20] = 0
    return token_ids(device, 4, length), mask


def in_pieces(model, ids, cuts, cache, mask=None):
    logits = []
    for start, stop in itertools.pairwise([0, *cuts, ids.shape[1]]):
        seen = None if mask is None else mask[:, :stop]
        logits.append(model(ids[:, start:stop], attention_mask=seen, **{CACHE: cache}).logits)
    return torch.cat(logits, 1)


@pytest.mark.kernel
def test_cached_pieces(model):
    ids = token_ids(model.device, 1, 80)
    assert_same(in_pieces(model, ids, [1, 3, 6, 70, 71], DynamicCache(config=model.config)), model(ids).logits)


def test_a_static_cache_can_be_reset(model):
    cache = StaticCache(model.config, max_cache_len=50)
    for _ in range(2):
        ids = token_ids(model.device, 2, 40)
        assert_same(in_pieces(model, ids, [9, 10, 30], cache), model(ids).logits)
        cache.reset()


def test_a_mask_as_wide_as_a_static_cache(model):
    (ids, mask), cache, logits = padded_rows(model.device), StaticCache(model.config, max_cache_len=50), []
    for start, stop in ((0, 13), (13, 14), (14, 30)):
        wide = torch.nn.functional.pad(mask[:, :stop], (0, 50 - stop))
        logits.append(model(ids[:, start:stop], attention_mask=wide, **{CACHE: cache}).logits)
    assert_same(torch.cat(logits, 1)[mask.bool()], model(ids, attention_mask=mask).logits[mask.bool()])


def test_a_cache_filled_in_inference_mode(model):
    ids, cache = token_ids(model.device, 1, 12), DynamicCache(config=model.config)
    with torch.inference_mode():
        model(ids[:, :9], **{CACHE: cache})
    assert torch.equal(model.generate(ids, **{CACHE: cache}, **GREEDY), model.generate(ids, **GREEDY))


@pytest.mark.parametrize("cuts", [[], [1, 2, 8, 13, 25], list(range(1, 30))], ids=["whole", "pieces", "tokens"])
def test_padding_anywhere(model, cuts):
    ids, mask = padded_rows(model.device)
    logits = in_pieces(model, ids, cuts, DynamicCache(config=model.config), mask)
    for row, real in enumerate(mask.bool()):
        assert_same(logits[row, real], model(ids[row, real][None]).logits[0])


@pytest.mark.parametrize("marking", ["position_ids", "seq_idx", "cu_seq_lens"])
@pytest.mark.parametrize("attention", ["cqsa", "sdpa"])
def test_packed_documents(model, marking, attention):
    model.set_attn_implementation(attention)
    lengths = torch.tensor([20, 1, 50, 9], device=model.device)
    ids, ends = token_ids(model.device, 1, 80), torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    markings = {
        "position_ids": {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None].to(model.device)},
        "seq_idx": {"seq_idx": torch.repeat_interleave(lengths)[None], "attention_mask": torch.ones_like(ids)},
        "cu_seq_lens": {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends},
    }
    apart = torch.cat([model(document).logits for document in ids.split(lengths.tolist(), 1)], 1)
    assert_same(model(ids, **markings[marking]).logits, apart)


def test_packing_with_padding(model):
    ids, mask = padded_rows(model.device)
    seq_idx = (torch.arange(30, device=model.device) // 14).expand(4, -1)
    logits = model(ids, attention_mask=mask, seq_idx=seq_idx).logits
    for row, document in itertools.product(range(4), range(2)):
        own = mask[row].bool() & (seq_idx[row] == document)
        assert_same(logits[row, own], model(ids[row, own][None]).logits[0])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 1, "cache_implementation": "static"},
        {"num_beams": 3, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_generate_with_and_without_a_cache(model, options):
    ids, mask = (x[[0, 1, 3]] for x in padded_rows(model.device))
    beams = {name: value for name, value in options.items() if name.startswith("num_")}
    expected = model.generate(ids, attention_mask=mask, use_cache=False, **beams, **GREEDY)
    assert torch.equal(model.generate(ids, attention_mask=mask, **options, **GREEDY), expected)


def test_prompt_lookup_is_exact_or_refused(model):
    ids = token_ids(model.device, 1, 60)
    ids = torch.cat([ids, torch.arange(1, 97, device=model.device)[None], ids[:, :9]], 1)
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        with pytest.raises(ValueError, match="stateful"):
            model.generate(ids, prompt_lookup_num_tokens=3, **GREEDY)
    else:
        assert torch.equal(model.generate(ids, prompt_lookup_num_tokens=3, **GREEDY), model.generate(ids, **GREEDY))


@pytest.mark.parametrize("layers", ["amm", "mma", "aa", "mm"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layer_patterns(layers, cache, device):
    model, (ids, mask) = hybrid(device, layers, local_window=4), (x[:2] for x in padded_rows(device))
    assert_same(in_pieces(model, ids, [6, 7], DynamicCache(config=model.config)), model(ids).logits)
    expected = model.generate(ids, attention_mask=mask, use_cache=False, **GREEDY)
    assert torch.equal(model.generate(ids, attention_mask=mask, cache_implementation=cache, **GREEDY), expected)


@pytest.mark.parametrize("seed", range(25))
@torch.no_grad()
def test_random_splits_and_padding(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    window = {"local_window": rng.choice([1, 2, 3, 7, 50]), "local_sinks": rng.choice([0, 1, 4])}
    model = hybrid("cpu", rng.choice(["m", "ma", "am"]), mamba_d_conv=rng.choice([2, 4]), **window)
    ids, mask = token_ids("cpu", 3, 24), torch.rand(3, 24) < torch.tensor([[1], [0.8], [0.4]])
    cuts = sorted(rng.sample(range(1, 24), rng.choice([2, 8, 18])))
    logits = in_pieces(model, ids, cuts, DynamicCache(config=model.config), mask)
    for row, real in enumerate(mask):
        assert_same(logits[row, real], model(ids[row, real][None], use_cache=False).logits[0])


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, {"rope_type": "dynamic", "factor": 2.0}], ids=str)
@pytest.mark.parametrize(("layers", "attention"), [("mam", "cqsa"), ("ama", "cqsa"), ("ama", "sdpa")])
@pytest.mark.parametrize("keep", [0, 1, 11])
@torch.no_grad()
def test_a_long_prompt_goes_in_segments(rope, layers, attention, keep, device):
    model = hybrid(
        device, layers, local_window=5, rope_parameters=rope | {"rope_theta": 100.0}, max_position_embeddings=10
    )
    (ids, mask), lengths = padded_rows(device), []
    expected = copy.deepcopy(model)(ids, attention_mask=mask, logits_to_keep=keep, use_cache=False).logits
    enable_streaming(model, segment_tokens=8).set_attn_implementation(attention)
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: lengths.append(out.shape[1]))
    output, real = model(ids, attention_mask=mask, logits_to_keep=keep), mask.bool()[:, -keep:]
    assert lengths == [8, 8, 8, 6]
    assert_same(output.logits[real], expected[real])
    assert getattr(output, CACHE).get_seq_length() == 30


@torch.no_grad()
def test_keys_grow_in_place_and_copies_stay_apart(device):
    model, ids = hybrid(device, "a"), token_ids(device, 2, 12)
    ids[1, :10] = ids[0, :10]
    cache = getattr(model(ids[:1, :10]), CACHE)
    address, fork = cache.layers[0].keys.data_ptr(), copy.copy(cache)
    fork.layers = [copy.copy(cache.layers[0])]
    for token in (10, 11):
        logits = [model(ids[row, None, token, None], **{CACHE: each}).logits for row, each in enumerate((cache, fork))]
    assert_same(torch.cat(logits), model(ids).logits[:, -1:])
    assert cache.layers[0].keys.data_ptr() == address


def test_growing_copies_one_tensor_at_a_time(device):
    layer, k = GrowingLayer(), torch.ones(1, 1, 3000, 64, device=device)

    def fill_and_grow():
        layer.update(k, k)
        layer.update(k[:, :, :300], k[:, :, :300])

    with torch.no_grad():
        assert peak_bytes(fill_and_grow, device)[0] < 3.9 * k.nbytes


def test_generating_while_checkpointing_keeps_the_cache(model):
    ids = token_ids(model.device, 1, 9)
    expected = model.generate(ids, **GREEDY)
    model.train().gradient_checkpointing_enable()
    assert torch.equal(model.generate(ids, **GREEDY), expected)
    with torch.enable_grad(), pytest.raises(ValueError, match="cache twice"):
        model(ids, **{CACHE: DynamicCache(config=model.config)})


def test_an_assistant_is_exact_or_refused(model):
    ids, assistant = token_ids(model.device, 1, 20), copy.deepcopy(model)
    assistant.lm_head.weight.mul_(1 + torch.randn_like(assistant.lm_head.weight) / 3)
    assistant.generation_config.assistant_confidence_threshold = 0
    options = GREEDY | {"max_new_tokens": 20}
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        with pytest.raises(ValueError, match="stateful"):
            model.generate(ids, assistant_model=assistant, **options)
    else:
        assert torch.equal(model.generate(ids, assistant_model=assistant, **options), model.generate(ids, **options))


def test_recurrent_layers_keep_a_fixed_size(device):
    model = hybrid(device, "mm", local_window=8)
    sizes = {cache_bytes(getattr(model(token_ids(device, 1, length)), CACHE)) for length in (1, 9, 200)}
    assert len(sizes) == 1


def test_gradients_flow_through_the_cache(device):
    model, ids = hybrid(device, local_window=5), token_ids(device, 2, 20)
    weights, parameters = torch.randn(2, 20, 97, device=device) / 20, list(model.parameters())
    split = in_pieces(model, ids, [6, 7], DynamicCache(config=model.config))
    whole = model(ids).logits
    assert_same(*(torch.autograd.grad(logits, parameters, weights) for logits in (split, whole)))


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="slow, and later compilers keep the order")
@torch.no_grad()
def test_a_compiled_call_reads_the_cache_before_it_writes():
    model, ids = hybrid("cpu", "ma"), token_ids("cpu", 3, 86)
    cache = DynamicCache(config=model.config)
    model(ids[:, :77], **{CACHE: cache})
    assert_same(torch.compile(model)(ids[:, 77:], **{CACHE: cache}).logits, model(ids).logits[:, 77:])


def test_a_compiled_decode_step(model):
    torch._dynamo.reset()
    ids, mask = (x[:2] for x in padded_rows(model.device))
    expected = model.generate(ids, attention_mask=mask, **GREEDY)
    config = transformers.CompileConfig(fullgraph=True)
    if model.device.type == "cpu":
        config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    options = GREEDY | {"disable_compile": False, "cache_implementation": "static", "compile_config": config}
    assert torch.equal(model.generate(ids, attention_mask=mask, **options), expected)
