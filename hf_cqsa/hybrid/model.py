"""The hybrid's heads."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin
from transformers.cache_utils import Cache
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.models.jamba.modeling_jamba import load_balancing_loss_func
from transformers.utils.generic import can_return_tuple

from hf_cqsa.arguments import IGNORED, STRETCHES, kept_states, require_tokens
from hf_cqsa.compat import CACHE, is_checkpointing, make_countable
from hf_cqsa.distributed import torch_context
from hf_cqsa.distributed.calls import prepare_head, refuse_classifier, splittable
from hf_cqsa.distributed.stretches import Stretches
from hf_cqsa.hybrid import inputs
from hf_cqsa.hybrid.backbone import CQSAHybridModel, CQSAHybridPreTrainedModel
from hf_cqsa.hybrid.config import CQSAHybridConfig
from hf_cqsa.hybrid.replay.session import replaying
from hf_cqsa.streaming.calls import call_head, streamed


class CQSAHybridForCausalLM(CQSAHybridPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CQSAHybridConfig) -> None:
        super().__init__(config)
        self.model = CQSAHybridModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        self.post_init()

    @property
    def supports_context_parallel(self) -> bool:
        """For accelerate. The recurrent layers exchange their states, and attention keeps its masks."""
        return torch_context.is_recognisable()

    @splittable(prepare_head)
    @streamed(call_head)
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | dict | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_router_logits: bool | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        if output_router_logits is None:
            # Without the balancing loss, a router learns to starve most of its experts.
            trains_router = self.training and labels is not None and self.config.num_experts > 1
            output_router_logits = self.config.output_router_logits or trains_router
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_router_logits=output_router_logits,
            return_dict=True,
            **{CACHE: past_key_values if cache is None else cache},
            **kwargs,
        )
        logits, loss, aux_loss = self.lm_head(kept_states(outputs.last_hidden_state, logits_to_keep)), None, None
        if outputs.router_logits:
            aux_loss = self._balancing_loss(
                outputs.router_logits, outputs.last_hidden_state, attention_mask, kwargs.get(STRETCHES)
            )
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
            if aux_loss is not None:
                weight = (self.config.router_aux_loss_coef or 0) * _share_of_step(labels, **kwargs)
                loss = loss + (aux_loss.to(labels.device) * weight).to(loss.device)
        return MoeCausalLMOutputWithPast(
            loss=loss,
            aux_loss=aux_loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            router_logits=outputs.router_logits,
            **{CACHE: getattr(outputs, CACHE)},
        )

    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Transformers' `generate`. On a GPU it decodes by CUDA graphs, unless `disable_compile=True`."""
        # Beside embeddings, the ids may be empty. Transformers reads the last token before it calls the model.
        prompts = (kwargs.get("inputs_embeds"), inputs, kwargs.get("input_ids"))
        if (prompt := next((each for each in prompts if each is not None), None)) is not None:
            require_tokens(prompt)
        make_countable(kwargs.get(CACHE))
        configured = any(
            config is not None and config.disable_compile for config in (generation_config, self.generation_config)
        )
        with replaying(None if kwargs.get("disable_compile", configured) else self.model):
            return super().generate(inputs, generation_config, *args, **kwargs)

    def create_masks_for_generate(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, **kwargs: Any
    ) -> dict[str, Tensor | None]:
        """For static caches. Transformers' version forgets that a single token can be padding."""
        return inputs.masks_by_layer_type(self.config, inputs_embeds, attention_mask, kwargs[CACHE])

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict, *args: Any, **kwargs: Any
    ) -> None:
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)
        make_countable(model_kwargs.get(CACHE))

    def _balancing_loss(
        self, router_logits: tuple[Tensor, ...], like: Tensor, mask: Tensor | dict | None, stretches: Stretches | None
    ) -> Tensor:
        if (
            torch.is_grad_enabled()
            and like.requires_grad
            and not router_logits[-1].requires_grad
            and is_checkpointing(self)
        ):
            raise ValueError("Reentrant checkpointing cuts off the balancing loss. Set use_reentrant=False.")
        if stretches is not None:  # the loss is a product of two means over the whole sequence
            joined = (stretches.join(each.unflatten(0, like.shape[:2])) for each in router_logits)
            router_logits = tuple(each.flatten(0, 1) for each in joined)
            mask = stretches.join(mask) if isinstance(mask, Tensor) else None
        real = (
            mask[:, -(len(router_logits[0]) // len(mask)) :] if isinstance(mask, Tensor) and mask.dim() == 2 else None
        )
        if real is not None:
            real = real.bool() | ~real.any()  # a batch of nothing but padding would divide by zero
        return load_balancing_loss_func(router_logits, self.config.num_experts, self.config.num_experts_per_tok, real)


def _share_of_step(
    labels: Tensor,
    num_items_in_batch: Tensor | int | None = None,
    shift_labels: Tensor | None = None,
    ignore_index: int = IGNORED,
    **_: Any,
) -> Tensor | float:
    """This batch's part of an accumulated step. Trainer sums such losses, and does not average them."""
    if num_items_in_batch is None:
        return 1.0
    targets = labels[..., 1:] if shift_labels is None else shift_labels
    # The count is zero without targets, and may be a fraction on a rank that has part of a sequence.
    return (targets != ignore_index).sum() / torch.as_tensor(num_items_in_batch, device=targets.device).clamp(min=1e-6)


class CQSAHybridForSequenceClassification(GenericForSequenceClassification, CQSAHybridPreTrainedModel):
    """Classifies by the last token that is not padding."""

    forward = splittable(refuse_classifier)(GenericForSequenceClassification.forward)
