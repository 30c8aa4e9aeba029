import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tiny import assert_same, hybrid, token_ids, train


@pytest.mark.parametrize(
    "options", [{}, {"gradient_checkpointing": True, "bf16": True}], ids=["fp32", "bf16 checkpointed"]
)
def test_lora_with_trainer_learns_saves_and_reloads(options, device, tmp_path):
    hybrid(local_window=5).save_pretrained(tmp_path / "base")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), LoraConfig(task_type="CAUSAL_LM"))
    rows = token_ids("cpu", 4, 40)
    before = model(rows, labels=rows).loss
    train(model, rows, tmp_path, device, max_steps=15, **options).save_model(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert reloaded(rows, labels=rows).loss < 0.9 * before
    adapters = {name: weight.cpu() for name, weight in model.state_dict().items() if "lora_" in name}
    assert all(torch.equal(weight, reloaded.state_dict()[name]) and weight.any() for name, weight in adapters.items())
    assert all(any(f"layers.{layer}." in name for name in adapters) for layer in range(3))


def test_merged_lora_equals_unmerged(device):
    base, ids = hybrid(device, local_window=5), token_ids(device, 2, 30)
    untouched = base(ids).logits
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    model = get_peft_model(base, LoraConfig(target_modules=linear, init_lora_weights=False))
    adapted = model(ids).logits
    assert (adapted - untouched).abs().max() > 0.1
    assert_same(model.merge_and_unload()(ids).logits, adapted)


def test_accumulation_equals_one_large_batch(device, tmp_path):
    rows, results = token_ids("cpu", 4, 30), []
    for batch in (4, 1):
        torch.manual_seed(1)
        model = hybrid(local_window=5)
        steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch, "max_steps": 1}
        train(model, rows, tmp_path, device, optim="sgd", learning_rate=1.0, max_grad_norm=0, **steps)
        results.append(model.state_dict())
    assert_same(*results)
