"""Some builds of PyTorch come without torch.distributed."""

import os
import subprocess
import sys

import ranks

SCRIPT = """
from importlib.machinery import ExtensionFileLoader

load = ExtensionFileLoader.exec_module

def load_without_distributed(self, module):
    load(self, module)
    if module.__name__ == "torch._C":
        for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
            vars(module).pop(name, None)

ExtensionFileLoader.exec_module = load_without_distributed
import torch, cqsa_conversion.convert, hf_cqsa, tiny

assert not torch.distributed.is_available()
model, ids = hf_cqsa.enable_streaming(tiny.hybrid(), segment_tokens=4), tiny.token_ids("cpu", 1, 9)
model(ids, labels=ids).loss.backward()
assert model.lm_head.weight.grad.any()
"""


def test_one_device_needs_no_distributed_build():
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | ranks.environment(), check=True)
