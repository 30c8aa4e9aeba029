"""Values in a config that decide how a model is run."""

HYBRID = "cqsa_hybrid"
ATTENTION, RECURRENT = "full_attention", "linear_attention"
# Kinds of RoPE that choose their frequencies on the host, by the last position of a call.
DYNAMIC_ROPE = ("dynamic", "longrope")
