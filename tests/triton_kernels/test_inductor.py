"""Inductor writes Triton kernels, and picks their target and driver by itself."""

import os
import subprocess
import sys

SCRIPT = """
import torch, torch._inductor.config, triton, triton.language as tl
from bevel.driver import launch

launched = []
launch.observers.append(launched.append)
torch._inductor.config.cpu_backend = "triton"

@triton.jit
def add_one(x):
    at = x + tl.program_id(0)
    tl.store(at, tl.load(at) + 1)

def function(x):
    y = x.sin()
    add_one[(100,)](y)
    return y.softmax(0)

x = torch.randn(7, 100)
torch.testing.assert_close(torch.compile(function, fullgraph=True)(x), function(x))
assert launched
assert triton.runtime.driver.active.get_current_target().arch == "bevel"
"""


def test_inductor_runs_its_kernels_on_bevel(tmp_path):
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    (script := tmp_path / "script.py").write_text(SCRIPT)  # its first launch is inside the compiled function
    subprocess.run([sys.executable, script], env=os.environ | settings, check=True, timeout=600)
