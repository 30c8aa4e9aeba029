"""Trains the new layers, and then the whole hybrid, to imitate the teacher."""
