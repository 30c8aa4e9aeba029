"""Several devices, on torch.distributed: one sequence split between ranks, and sharded weights."""
