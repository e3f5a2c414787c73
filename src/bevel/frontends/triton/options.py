"""What Bevel makes of Triton's launch options and settings. Each is obeyed, is only a hint, or is refused.

Importing Triton imports this, so this imports Triton only inside functions.
"""

from __future__ import annotations

import dataclasses
import functools
import glob
import hashlib
import os
import sys
from typing import Any

from bevel.errors import BevelError, calling_line
from bevel.frontends.triton import compat
from bevel.frontends.triton.ascend_mode import MODE

ARCH = "bevel"
_FOREIGN_STAGES = ("ttgir", "llir", "ptx", "cubin")  # NVIDIA's, which Bevel's code does not pass through


@dataclasses.dataclass(frozen=True)
class Options:
    """Triton refuses a launch keyword that has no field here. docs/triton.md gives the reason for each hint."""

    # Obeyed by Triton's front end.
    debug: bool = False
    sanitize_overflow: bool = True
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5", "fp8e4b8", "fp8e5b16", "fp8e4b15")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "tf32"
    allowed_dot_input_precisions: tuple[str, ...] = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 2**30
    backend_name: str = "cpu"
    arch: str = ARCH
    # Obeyed by Bevel.
    enable_fp_fusion: bool = True
    launch_cooperative_grid: bool = False
    num_warps: int = 4
    num_stages: int = 3
    multibuffer: bool = True  # Triton-Ascend's
    maxnreg: int | None = None
    ptx_options: str | None = None
    # Refused, unless it names TTIR or is empty.
    ir_override: str | None = None
    instrumentation_mode: str = ""
    # Hints.
    num_ctas: int = 1
    cluster_dims: tuple[int, ...] = (1, 1, 1)
    warp_size: int = 32
    min_shared_mem: int | None = None
    ptx_version: int | None = None
    extern_libs: Any = None
    enable_reflect_ftz: bool = True
    launch_pdl: bool = False
    sched4reg: bool = False
    clc: bool = False
    fpsan_homomorphic_casts: bool = False
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1

    def hash(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


# Triton-Ascend's. They choose among its compiler's passes, and how it maps programs to cores and to SIMT threads.
ASCEND_HINTS = """add_auto_scheduling allow_fp8e4nv auto_blockify_size auto_tile_and_bind_subblock
    auto_vectorize_v2_max_fused_ops_num bisheng_options compile_mode compile_on_910_95
    deprecated_fp8_dtypes disable_auto_inject_block_sync disable_size_align_for_cast
    disable_tightly_coupled_buffer_reuse enable_auto_bind_sub_block enable_auto_vectorize_v2
    enable_bishengir_simt_optimization enable_cce_vf_auto_sync enable_cce_vf_remove_membar
    enable_drop_unit_dims enable_flatten enable_hivm_auto_cv_balance enable_mask_fallback_conversion
    enable_mixed_cv enable_nd2nz_on_vector enable_persistent enable_select_analysis
    enable_simt_reorder_instruction enable_sync_block_lock enable_ubuf_saving enable_vf_fusion
    enable_warp_specialization force_simt_only force_simt_template
    hfusion_enable_multiple_consumer_fusion inject_barrier_all inject_block_all kernel_name
    limit_auto_multi_buffer_of_local_buffer limit_auto_multi_buffer_only_for_local_buffer llvm_version
    mix_mode num_buffers_warp_spec num_consumer_groups optimize_dynamic_offset optimize_epilogue
    parallel_mode prevec_max_fused_ops_num reg_dec_producer reg_inc_consumer set_workspace_multibuffer
    shared_mem_dynamic_size simt_stack_limit sync_solver tile_mix_cube_loop tile_mix_vector_loop
    unit_flag use_bytecode vf_merge_level"""


@functools.cache
def _ascend_options() -> type[Options]:
    fields = [(name, Any, None) for name in ("disable_fma", *ASCEND_HINTS.split())]
    return dataclasses.make_dataclass("Options", fields, bases=(Options,), frozen=True)


def is_host(target: Any) -> bool:
    """Whether this target of Triton's is the one that Bevel's driver gives where it has no GPU."""
    if target.backend == "cuda":
        from bevel.frontends.triton import device

        return bool(device.stands_in and target.arch == device.card().capability)
    return bool(target.arch == ARCH or (MODE.is_on and target.backend == "npu"))


def is_option(name: str) -> bool:
    return hasattr(_ascend_options() if MODE.is_on else Options, name)


def parse(options: dict[str, Any]) -> Options:
    from triton import knobs

    kind = _ascend_options() if MODE.is_on else Options
    chosen = {name: options[name] for name in kind.__dataclass_fields__ if options.get(name) is not None}
    # Without `debug` Triton drops the overflow checks, but not the arithmetic that feeds them.
    chosen["sanitize_overflow"] = bool(chosen.get("debug") and chosen.get("sanitize_overflow", True))
    chosen["enable_fp_fusion"] = compat.fuses_floats(chosen.get("enable_fp_fusion")) and not chosen.get("disable_fma")
    return kind(**{"ptx_options": knobs.nvidia.ptxas_options, **chosen})


def _refusal(what: str, hint: str) -> BevelError:
    return BevelError("unsupported-option", f"Bevel cannot {what}", calling_line(), hint)


def check(options: Options, language: Any, is_gpu: bool) -> None:
    from triton import knobs

    if getattr(language, "name", None) == "GLUON":
        message = "Bevel cannot compile a Gluon kernel, whose layouts and instructions are one GPU's"
        raise BevelError(
            "unsupported-op", message, calling_line(), "write it with `triton.jit`, or use NVIDIA's backend"
        )
    if options.instrumentation_mode:
        raise _refusal(f"instrument a kernel for `{options.instrumentation_mode}`", "use `bevel check`")
    if options.ir_override and not options.ir_override.endswith(".ttir"):
        raise _refusal(f"take `{options.ir_override}` as `ir_override`", "only a `.ttir` file can stand in")
    if getattr(knobs.runtime, "add_stages_inspection_hook", None):
        raise _refusal("run a pipeline that `add_stages_inspection_hook` changes", "unset the hook")
    if is_gpu and getattr(sys.modules.get("torch._inductor.config"), "cpp_wrapper", False):
        raise _refusal("be launched by Inductor's C++ wrapper", "turn `cpp_wrapper` off, or use NVIDIA's backend")


def check_overrides(name: str) -> None:
    from triton import knobs

    for stage in _FOREIGN_STAGES if knobs.compilation.override else ():
        pattern = os.path.join(glob.escape(knobs.cache.override_dir), "*", f"{name}.{stage}")
        for path in glob.glob(pattern):
            raise _refusal(f"take `{path}` in place of a kernel", "only a `.ttir` file can stand in")
