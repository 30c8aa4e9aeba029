"""Transformers' own ModelTesterMixin on the hybrid. `make upstream` fetches it and runs this file."""

import os
import sys
import types
import unittest
from unittest import mock

import torch
from transformers.testing_utils import torch_device

from hf_cqsa import CQSAHybridForCausalLM, CQSAHybridForSequenceClassification, CQSAHybridModel
from tiny import SIZES, hybrid_config, token_ids

# The source distribution lacks two modules that the mixin imports.
for name, mixin in {
    "exporters.test_export": "ExportTesterMixin",
    "generation.test_utils": "GenerationTesterMixin",
}.items():
    sys.modules[f"upstream_tests.{name}"] = types.SimpleNamespace(**{mixin: type(mixin, (), {})})
sys.modules["upstream_tests"] = types.ModuleType("upstream_tests")
sys.modules["upstream_tests"].__path__ = [os.environ["TRANSFORMERS_TESTS"]]

from upstream_tests import test_modeling_common as common  # noqa: E402

# The mixin tells what a class is for from these tables of built-in models.
common.MODEL_MAPPING_NAMES["cqsa_hybrid"] = CQSAHybridModel.__name__
common.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["cqsa_hybrid"] = CQSAHybridForCausalLM.__name__
common.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES["cqsa_hybrid"] = CQSAHybridForSequenceClassification.__name__


def by_design(reason):
    return unittest.skip(reason)(lambda self: None)


class Tester:
    batch_size, seq_length, is_training, num_labels, type_sequence_label_size = 3, 7, True, 3, 2
    hidden_size, num_attention_heads, vocab_size = (
        SIZES["hidden_size"],
        SIZES["num_attention_heads"],
        SIZES["vocab_size"],
    )

    def __init__(self, layers, **fields):
        self.layers, self.fields, self.num_hidden_layers = layers, fields, len(layers)

    def get_config(self):
        return hybrid_config(self.layers, **self.fields)

    def prepare_config_and_inputs_for_common(self):
        ids = token_ids(torch_device, self.batch_size, self.seq_length)
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(4)}


class Conformance(common.ModelTesterMixin):
    all_model_classes = (CQSAHybridModel, CQSAHybridForCausalLM, CQSAHybridForSequenceClassification)
    all_generative_model_classes = ()  # the generation mixin is not distributed; tests/hybrid covers that ground

    test_sdpa_can_dispatch_non_composite_models = by_design('the default is "cqsa"')
    test_bc_cache_name_forward = by_design("both names of the cache work, without a deprecation warning")
    test_attention_outputs = by_design("only attention layers have weights; see test_interfaces.py")

    def test_model_outputs_equivalence(self):
        with self.eager():
            super().test_model_outputs_equivalence()

    def test_capture_outputs_decorator(self):
        with self.eager():
            super().test_capture_outputs_decorator()

    def eager(self):
        """For tests that ask for attention weights."""
        return mock.patch.dict(self.model_tester.fields, attn_implementation="eager")


class TestDense(Conformance, unittest.TestCase):
    model_tester = Tester("ma")

    test_output_router_logits_from_config = by_design("no experts")
    test_eager_matches_batched_and_grouped_inference_0_fp16 = by_design("no experts")
    test_eager_matches_batched_and_grouped_inference_1_fp32 = by_design("no experts")
    test_eager_matches_batched_and_grouped_inference_2_bf16 = by_design("no experts")


class TestWindowAndExperts(Conformance, unittest.TestCase):
    model_tester = Tester("ma", local_window=3, num_experts=4)

    test_training_gradient_checkpointing_use_reentrant_true = by_design("refused: it would cut off the balancing loss")
