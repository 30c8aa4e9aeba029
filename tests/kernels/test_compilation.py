import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cqsa_kernels

pytest.importorskip("triton")


def launched_kernels():
    source = "".join(path.read_text() for path in Path(cqsa_kernels.__file__).parent.rglob("*.py"))
    return set(re.findall(r"(\w+)\[\(", source)) & set(re.findall(r"^def (\w+)", source, re.MULTILINE))


@pytest.mark.compilation
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 99), (90, 227)], ids=["sm_80", "sm_90"])
def test_every_kernel_compiles_within_shared_memory(capability, shared_kib):
    """sm_80 gets the configurations of consumer cards, so it is held to their limit."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    # Quicker, and shared memory is laid out before ptxas runs.
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"
    script = Path(__file__).with_name("ahead_of_time.py")
    run = subprocess.run([sys.executable, script, str(capability)], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    launches = [json.loads(line) for line in run.stdout.splitlines()]
    assert {launch["kernel"] for launch in launches} == launched_kernels()
    assert [launch for launch in launches if launch["shared"] > shared_kib * 1024 or not launch["fused"]] == []
