"""Exact attention under a memory budget, and Mamba-2 hybrids. Importing this registers both with Transformers."""

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from cqsa_kernels.ssd import ssd
from hf_cqsa.attention.api import attention, plan
from hf_cqsa.attention.interface import cqsa_attention, set_memory_budget
from hf_cqsa.attention.lazy_mask import describe_mask
from hf_cqsa.distributed.mixers import shard_mixers
from hf_cqsa.distributed.split import split_sequence
from hf_cqsa.hybrid.backbone import CQSAHybridModel
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.model import CQSAHybridForCausalLM, CQSAHybridForSequenceClassification
from hf_cqsa.streaming.api import enable_streaming

__all__ = [
    "CQSAHybridConfig",
    "CQSAHybridForCausalLM",
    "CQSAHybridForSequenceClassification",
    "CQSAHybridModel",
    "attention",
    "enable_streaming",
    "plan",
    "set_memory_budget",
    "shard_mixers",
    "split_sequence",
    "ssd",
]

AttentionInterface.register("cqsa", cqsa_attention)
AttentionMaskInterface.register("cqsa", describe_mask)
AutoConfig.register(CQSAHybridConfig.model_type, CQSAHybridConfig)
AutoModel.register(CQSAHybridConfig, CQSAHybridModel)
AutoModelForCausalLM.register(CQSAHybridConfig, CQSAHybridForCausalLM)
AutoModelForSequenceClassification.register(CQSAHybridConfig, CQSAHybridForSequenceClassification)
TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[CQSAHybridConfig.model_type] = [
    "q_proj",
    "v_proj",
    "in_proj",
    "out_proj",
]
