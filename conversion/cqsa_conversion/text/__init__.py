"""The tokens that a conversion measures and trains on."""
