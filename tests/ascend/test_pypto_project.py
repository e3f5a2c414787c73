"""The Ascend C of PyPTO kernels, on the model of the API.

Other tests launch the kernels, and check the simulator's results against NumPy. The project's test program then checks
the model's results against the simulator's.
"""

import shutil

import numpy as np
import pytest
import test_pypto as kernels
import test_pypto_cube as cube
import test_pypto_tiles as tiles
import test_pypto_tracing as tracing
import test_vf as vf

from bevel.driver import launch
from bevel.passes.runner import Options
from bevel.runtime.files import write_folder
from bevel.tools.compile.session import Session


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_vector_functions_whole_tiles_and_matmuls_run_as_ascend_c(models, tmp_path, monkeypatch):
    session = Session("ascend-950", "project", Options())
    monkeypatch.setattr(launch, "watchers", [session.watch])
    kernels.test_control_flow_is_decided_at_run_time()
    tracing.test_an_unrolled_loop_divides_as_a_rolled_one()
    vf.test_accesses_of_one_variable_to_one_address_are_in_order()
    vf.test_without_post_update_only_a_store_by_blocks_adds_its_repeat_stride()
    vf.test_shifts_by_a_register(np.int8)
    vf.test_bfloat16_saturates_in_half_only_if_asked()
    tiles.test_compare_and_select(np.float32)
    tiles.test_rearranging()
    tiles.check(cube.pl.cast, tiles.data(np.int8).astype(np.float16), tiles.data(np.int8))
    cube.test_a_deep_product_on_several_blocks(is_transposed=True)
    cube.pl.jit(cube.negated_product)(cube.data(32, 64), cube.data(64, 48), np.zeros((32, 48), np.float32), 0, 1)

    write_folder(tmp_path, session.project("example"))
    sources = tmp_path / "kernels.asc", tmp_path / "test_kernels.cpp"
    done = models("ascend-950").run_program(*sources, args=[tmp_path / "data"])
    assert done.returncode == 0 and done.stdout.endswith(" passed, 0 failed, 0 not checked\n"), (
        done.stdout + done.stderr
    )
