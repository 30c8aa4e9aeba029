"""This model needs the hf-cqsa package."""

from hf_cqsa import CQSAHybridConfig, CQSAHybridModel, CQSAHybridForCausalLM, CQSAHybridForSequenceClassification
