import psutil
import torch

from hf_cqsa.streaming.host import Host


def test_parked_tensors_are_not_rounded_up_one_by_one(device):
    """Just above a power of two, the pinned allocator would take twice each tensor's size."""
    x, host = (
        torch.ones(2**22 + 999 if device.type == "cuda" else 2**14 + 999, dtype=torch.uint8, device=device),
        Host(device),
    )
    Host(device).park([x[:9]])  # starts the streams
    before = psutil.Process().memory_info().rss
    parked = host.park([x] * 60)
    host.settle()
    slabs = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in parked}.values()
    assert all(size.bit_count() == 1 for size in slabs), "the allocator adds nothing to these"
    assert sum(slabs) <= 60 * x.nbytes * 8 / 7
    assert device.type == "cpu" or psutil.Process().memory_info().rss - before <= 60 * x.nbytes * 8 / 7
    assert all(torch.equal(each, x) for each in host.fetch(parked)())
