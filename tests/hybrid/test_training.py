import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from tiny import assert_same, hybrid, hybrid_config, token_ids, train, word_tokenizer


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


def test_resuming_gives_the_uninterrupted_run(device, tmp_path):
    rows, results = token_ids("cpu", 8, 20), []
    options = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    options |= {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 3}
    for seed, resume in ((1, None), (2, tmp_path / "checkpoint-3")):
        torch.manual_seed(seed)
        model = hybrid(local_window=5, num_experts=3, attention_dropout=0.1, tie_word_embeddings=True)
        train(model, rows, tmp_path, device, resume, **options)
        results.append(model.state_dict())
    assert_same(*results)


def test_qlora(device, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    # The CPU kernels of bitsandbytes take only widths that are multiples of 32.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "mamba_n_heads": 32, "mamba_d_head": 2, "mamba_d_state": 8}
    hybrid(local_window=5, **sizes).save_pretrained(tmp_path)
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantised, device_map={"": device})
    assert isinstance(model.model.layers[0].mamba.in_proj, bnb.nn.Linear4bit)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model, rows = get_peft_model(prepare_model_for_kbit_training(model), lora).train(), token_ids(device, 4, 30)
    before = model(rows, labels=rows).loss
    train(model, rows.cpu(), tmp_path, device, max_steps=12, bf16=True)
    assert model(rows, labels=rows).loss < 0.8 * before
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert model.eval().generate(rows[:1], max_new_tokens=4).shape == (1, 34)


@pytest.mark.parametrize("experts", [1, 3])
def test_sft_with_packing_equals_sft_without(experts, device, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    hybrid(local_window=5, num_experts=experts).save_pretrained(tmp_path / "base")
    word_tokenizer().save_pretrained(tmp_path / "base")
    data = datasets.Dataset.from_dict({"input_ids": [token_ids("cpu", n).tolist() for n in (20, 3, 31, 9)]})
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "bf16": False, "use_cpu": device.type == "cpu"}
    options |= {"report_to": [], "save_strategy": "no", "max_length": 64, "per_device_train_batch_size": 4}
    results = []
    for packing in (False, True):
        trainer = trl.SFTTrainer(
            str(tmp_path / "base"), trl.SFTConfig(tmp_path, packing=packing, **options), train_dataset=data
        )
        assert len(trainer.train_dataset) == (1 if packing else 4)
        trainer.train()
        results.append(trainer.model.state_dict())
    assert_same(*results)


def test_adapters_under_autocast_get_the_gradients_of_pefts_own_casts(device):
    lora, ids = LoraConfig(target_modules="all-linear", init_lora_weights=False), token_ids(device, 2, 20)
    model, gradients = get_peft_model(hybrid(device, local_window=5).bfloat16(), lora), []
    for training in (False, True):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model.train(training)(ids, labels=ids).loss
        found = torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])
        gradients.append(torch.cat([each.flatten() for each in found]))
    assert (gradients[0] - gradients[1]).norm() <= 2**-7 * gradients[0].norm()
    assert model(ids).logits.isfinite().all(), "without autocast, PEFT casts again"


def test_other_kinds_of_adapter_train_under_autocast():
    model = get_peft_model(
        hybrid(), IA3Config(target_modules=["in_proj", "down_proj"], feedforward_modules=["down_proj"])
    )
    ids = token_ids("cpu", 2, 9)
    with torch.autocast("cpu", torch.bfloat16):
        model.train()(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


def test_activated_lora_refuses_padding():
    model = get_peft_model(hybrid(), LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2]))
    with pytest.raises(ValueError, match="Activated LoRA"):
        model(torch.tensor([[0, 5, 1, 2, 7]]), attention_mask=torch.tensor([[0, 1, 1, 1, 1]]))


@pytest.mark.gpu
def test_thirty_steps_on_the_kernels_move_the_weights_as_on_the_twins(tmp_path):
    start, rows, moves = hybrid(local_window=5), token_ids("cpu", 8, 150), []
    for device in ("cpu", "cuda"):
        model = copy.deepcopy(start)
        train(
            model, rows, tmp_path, torch.device(device), max_steps=30, per_device_train_batch_size=2, learning_rate=1e-3
        )
        moves.append([new.cpu() - old for new, old in zip(model.parameters(), start.parameters(), strict=True)])
    for (name, _), twin, kernel in zip(start.named_parameters(), *moves, strict=True):
        assert (kernel - twin).norm() < 0.01 * twin.norm(), name


def test_a_classifier_learns_from_padded_rows(device, tmp_path):
    model = AutoModelForSequenceClassification.from_config(hybrid_config(num_labels=2)).to(device)
    ids, labels = token_ids(device, 8, 12), torch.arange(8, device=device) % 2
    ids[:4, 7:] = 0
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(15):
        optimizer.zero_grad()
        model(ids, attention_mask=ids != 0, labels=labels).loss.backward()
        optimizer.step()
    logits = model(ids, attention_mask=ids != 0).logits
    assert torch.equal(logits.argmax(1), labels)
    assert_same(logits[:4], model(ids[:4, :7]).logits)


def test_accumulation_equals_one_large_batch(device, tmp_path):
    rows, results = token_ids("cpu", 4, 30), []
    for batch in (4, 1):
        torch.manual_seed(1)
        model = hybrid(local_window=5)
        steps = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch, "max_steps": 1}
        train(model, rows, tmp_path, device, optim="sgd", learning_rate=1.0, max_grad_norm=0, **steps)
        results.append(model.state_dict())
    assert_same(*results)
