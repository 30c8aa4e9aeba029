"""The hybrid on several devices: one sequence split between ranks, and sharded mixers."""
