"""Chooses the layers that keep attention, by measurement."""

from cqsa_conversion.probe import Probe
from cqsa_conversion.progress import bar

# Layers that work in pairs show their worth only once the first is back, so the first rounds try every layer.
FULL_ROUNDS = 2
# Later rounds try this many: those that did best when last tried.
SHORTLIST = 8


def choose_layers(probe: Probe, count: int) -> list[int]:
    """Start with no attention, then restore `count` times the layer that brings the model closest to the teacher."""
    kept: set[int] = set()
    gains = dict.fromkeys(probe.layers, 0.0)
    trials = [len(gains) - done if done < FULL_ROUNDS else min(SHORTLIST, len(gains) - done) for done in range(count)]
    states = probe.teacher_states[:1]
    with bar("Choosing attention layers", "trial", total=sum(trials)) as progress:
        for width in trials:
            states = probe.states(kept, states)
            divergence = probe.divergence(states)
            progress.set_postfix(kl=f"{divergence:.3f}", kept=sorted(kept))
            tried = sorted(gains, key=gains.__getitem__, reverse=True)[:width]
            for layer in tried:
                # The layers before this one are unchanged, so their states are reused.
                gains[layer] = divergence - probe.divergence(probe.states(kept | {layer}, states[: layer + 1]))
                progress.update()
            best = max(tried, key=gains.__getitem__)
            kept.add(best)
            del gains[best]
            states = states[: best + 1]
    return sorted(kept)


def swap_layers(probe: Probe, chosen: list[int]) -> list[int]:
    """Give each chosen layer's place to the one that does best there. An early pick may have become redundant."""
    kept = set(chosen)
    for leaving in bar("Reconsidering them", "layer", iterable=chosen):
        kept.remove(leaving)
        states = probe.states(kept, probe.teacher_states[:1])
        others = (layer for layer in probe.layers if layer not in kept)
        scores = {layer: probe.divergence(probe.states(kept | {layer}, states[: layer + 1])) for layer in others}
        kept.add(min(scores, key=scores.__getitem__))
    return sorted(kept)
