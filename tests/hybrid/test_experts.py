import pytest
import torch
from transformers import DynamicCache, JambaConfig
from transformers.models.jamba.modeling_jamba import JambaSparseMoeBlock

from hf_cqsa import CQSAHybridForCausalLM
from hf_cqsa.compat import CACHE
from hf_cqsa.hybrid.mlp import SparseExperts
from tiny import assert_same, hybrid, hybrid_config, token_ids


def test_period_and_offset():
    model = hybrid(layers="mamam", num_experts=4, expert_layer_period=3, expert_layer_offset=1)
    assert [index for index, layer in enumerate(model.model.layers) if isinstance(layer.mlp, SparseExperts)] == [1, 4]


@pytest.mark.parametrize("implementation", [None, "eager", "grouped_mm", "batched_mm"])
def test_the_block_is_jambas(implementation, device):
    ours = (
        hybrid(device, num_experts=5, num_experts_per_tok=3, experts_implementation=implementation).model.layers[1].mlp
    )
    config = JambaConfig(
        hidden_size=48, intermediate_size=40, num_experts=5, num_experts_per_tok=3, experts_implementation="eager"
    )
    theirs, x = JambaSparseMoeBlock(config).to(device), torch.randn(2, 9, 48, device=device)
    theirs.load_state_dict(ours.state_dict())
    assert_same(ours(x), theirs(x))


def test_a_cache_changes_nothing(device):
    model, ids = hybrid(device, num_experts=4), token_ids(device, 2, 12)
    cache = DynamicCache(config=model.config)
    assert_same(torch.cat([model(part, **{CACHE: cache}).logits for part in ids.split(5, 1)], 1), model(ids).logits)


def test_the_balancing_loss_counts_real_tokens_and_joins_the_loss_in_training():
    model, ids = hybrid(layers="mama", num_experts=4, router_aux_loss_coef=0.5), token_ids("cpu", 2, 12)
    mask = torch.arange(12) >= torch.tensor([[0], [5]])
    plain = model(ids, attention_mask=mask, labels=ids)
    trained = model.train()(ids, attention_mask=mask, labels=ids)
    shares = torch.cat([logits[mask.flatten()] for logits in trained.router_logits]).softmax(-1)
    load = shares.topk(2).indices.flatten().bincount(minlength=4) / len(shares)
    assert plain.aux_loss is None
    assert_same(trained.aux_loss, 4 * load @ shares.mean(0))
    assert_same(trained.loss, plain.loss + 0.5 * trained.aux_loss)


def test_accumulation_does_not_multiply_the_balancing_loss():
    model, ids = hybrid(num_experts=4, router_aux_loss_coef=10).train(), token_ids("cpu", 1, 12)
    assert_same(4 * model(ids, labels=ids, num_items_in_batch=4 * 11).loss, model(ids, labels=ids).loss)


def test_the_balancing_loss_follows_ignore_index():
    model, ids = hybrid(num_experts=4, router_aux_loss_coef=10).train(), token_ids("cpu", 1, 12)
    calls = ({"labels": ids.where(torch.arange(12) > 7, value), "ignore_index": value} for value in (-100, -1))
    assert_same(*(model(ids, num_items_in_batch=8, **call).loss for call in calls))


def test_a_batch_of_padding_adds_nothing():
    model, ids = hybrid(num_experts=4).train(), token_ids("cpu", 1, 12)
    loss = model(ids, attention_mask=ids * 0, labels=ids * 0 - 100, num_items_in_batch=5).loss
    loss.backward()
    assert loss == 0 and not any(weight.grad.any() for weight in model.parameters())


def test_checkpointing_keeps_the_routers_gradient_or_refuses():
    model, ids = hybrid(num_experts=4).train(), token_ids("cpu", 2, 12)

    def gradient():
        return torch.autograd.grad(model(ids, labels=ids).aux_loss, model.model.layers[1].mlp.router.weight)

    expected = gradient()
    model.gradient_checkpointing_enable()
    assert_same(gradient(), expected)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    with pytest.raises(ValueError, match="use_reentrant"):
        gradient()


def test_new_experts_start_at_the_usual_scale():
    block = CQSAHybridForCausalLM(hybrid_config(num_experts=8)).model.layers[1].mlp
    assert all(abs(weight.std() - 0.02) < 0.003 for weight in block.parameters())
