"""The teacher, and the students that share its weights."""

import hashlib
import json
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from cqsa_conversion import ConversionError
from cqsa_conversion.loading import check_finite
from cqsa_conversion.weights import hybrid_config, refuse_leftovers, starting_tensor
from hf_cqsa import CQSAHybridConfig, CQSAHybridForCausalLM

# The tensors that differ from the weight table's, by name.
Fitted = dict[str, Tensor]
# What a teacher's predictions and the training rows depend on, beside its weights.
SETTINGS = ("rope_parameters", "max_position_embeddings", "rms_norm_eps", "hidden_act", "head_dim")


def check_expressible(config: PreTrainedConfig, source: str) -> None:
    window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window is not None and slides and window < config.max_position_embeddings:
        raise ConversionError(
            f"{source} has a sliding_window of {window}, and the hybrid's attention layers see everything. "
            "Convert a release of the model that has none."
        )
    if not getattr(config, "is_causal", True):
        raise ConversionError(f"{source} has is_causal=False. Only causal models can be converted.")


class Teacher:
    """It runs as a hybrid that replaces no layer, so every family gets the same kernels and fast decoding."""

    def __init__(
        self, stored: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.stored, self.tokenizer, self.device, self.dtype = stored, tokenizer, device, dtype
        self.layers = range(stored.config.num_hidden_layers)
        self._source, self._shared = stored.state_dict(), Fitted()
        self.model = self.student(self.layers, 0, {})
        self.model.generation_config = GenerationConfig()
        self._shared = self.model.state_dict()
        refuse_leftovers(self._source, self._shared)
        check_finite("the source", self.model)

    def fingerprint(self) -> str:
        """Tells one teacher from another, whatever its folder, the device and the release of Transformers."""
        digest = hashlib.sha256(repr(sorted(self.tokenizer.get_vocab().items())).encode())
        settings = {name: getattr(self.model.config, name) for name in SETTINGS}
        digest.update(json.dumps(settings, sort_keys=True).encode())
        for name in sorted(self._source):
            digest.update(self._source[name].flatten()[::61].float().numpy().tobytes())
        return digest.hexdigest()

    def student(
        self, kept: Iterable[int], window: int, fitted: Fitted, trains: Callable[[str], bool] = lambda _: False
    ) -> CQSAHybridForCausalLM:
        """What it `trains` is its own, in fp32. Of the rest, it shares with the teacher what is not `fitted`."""
        config = hybrid_config(self.stored.config, kept, window)
        config.attention_dropout = 0.0  # checkpointing needs training mode, and a resumed run the same result
        model, weights = empty_hybrid(config), {}
        for name in model.state_dict():
            if trains(name):
                weights[name] = self._tensor(name, config, fitted).to(self.device, torch.float32, copy=True)
            elif name in self._shared and name not in fitted:
                weights[name] = self._shared[name]
            elif name == "lm_head.weight" and config.tie_word_embeddings:
                weights[name] = weights["model.embed_tokens.weight"]
            else:
                weights[name] = self._narrowed(name, self._tensor(name, config, fitted)).to(self.device)
        model.load_state_dict(weights, assign=True)
        for name, weight in model.named_parameters():
            weight.requires_grad_(trains(name))
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(self.device)
        return model.eval()

    def finished_student(self, kept: Iterable[int], window: int, fitted: Fitted) -> CQSAHybridForCausalLM:
        """On the CPU in the source's dtype, with the source's own bits wherever nothing was fitted."""
        config, dtype = hybrid_config(self.stored.config, kept, window), self.stored.dtype
        weights = {name: self._tensor(name, config, fitted) for name in empty_hybrid(config).state_dict()}
        model = CQSAHybridForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
        if broken := [
            name for name, weight in model.state_dict().items() if name in fitted and not weight.isfinite().all()
        ]:
            raise ConversionError(f"These tensors are not finite in {dtype}: {broken}. Save the source in bfloat16.")
        return model

    def _narrowed(self, name: str, tensor: Tensor) -> Tensor:
        """In the dtype in which the tensor is used."""
        return tensor.float() if ".mamba." in name and tensor.dim() != 2 else tensor.to(self.dtype)

    def _tensor(self, name: str, config: CQSAHybridConfig, fitted: Fitted) -> Tensor:
        return fitted[name] if name in fitted else starting_tensor(name, self._source, config)


def empty_hybrid(config: CQSAHybridConfig) -> CQSAHybridForCausalLM:
    with torch.device("meta"):
        return CQSAHybridForCausalLM(config)
