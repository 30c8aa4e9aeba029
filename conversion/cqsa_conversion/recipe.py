"""What a conversion was asked for."""

from dataclasses import dataclass
from fractions import Fraction

from cqsa_conversion import ConversionError

DEFAULT_RATIO, DEFAULT_WINDOW, DEFAULT_TOKENS = Fraction(1, 4), 64, 32_000_000
FEWEST_TOKENS = 2048


@dataclass(frozen=True)
class Recipe:
    attention_ratio: Fraction | float
    attention_layers: tuple[int, ...] | None  # None to choose them by measurement
    window: int
    tokens: int
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.attention_ratio <= 1:
            raise ConversionError(f"The attention ratio must be between 0 and 1; got {self.attention_ratio}.")
        if self.window < 0 or not 0 <= self.seed < 2**32:
            raise ConversionError(
                f"The window must be 0 or more, and the seed from 0 to 2^32 - 1; got {self.window} and {self.seed}."
            )
        if self.tokens and self.tokens < FEWEST_TOKENS:
            raise ConversionError(f"Train on at least {FEWEST_TOKENS:,} tokens, or on 0; got {self.tokens}.")

    def attention_count(self, layers: int) -> int:
        """How many of so many layers keep attention."""
        if self.attention_layers is None:
            return max(int(layers * self.attention_ratio), int(self.attention_ratio > 0))
        if stray := [layer for layer in self.attention_layers if not 0 <= layer < layers]:
            raise ConversionError(f"The source has layers 0 to {layers - 1}, so {stray} cannot keep attention.")
        return len(self.attention_layers)
