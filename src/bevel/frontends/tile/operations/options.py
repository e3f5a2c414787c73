"""The options of `jit` and `compile`, and the keys of `pass_configs`. Each is obeyed, a listed hint, or refused."""

from __future__ import annotations

import enum
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bevel.driver import targets
from bevel.errors import MissingName
from bevel.frontends.tile.operations.keywords import check_names, unknown
from bevel.frontends.tile.values.tracing import fault
from bevel.ir.nodes import Kernel, Op, Value
from bevel.ir.printer import to_text
from bevel.ir.rewrite import Rewriter, rewrite
from bevel.runtime.program import Source

DISABLE_PASSES, FUSE_FLOATS = "bevel.disable_passes", "bevel.fuse_floats"
INDEX_BITS, COMPILE_FLAGS, FAST_MATH = "tl.config_index_bitwidth", "tl.device_compile_flags", "tl.enable_fast_math"
AUTO_SCHEDULE = "tl.enable_auto_schedule"
_OBEYED = (
    AUTO_SCHEDULE,
    DISABLE_PASSES,
    FUSE_FLOATS,
    INDEX_BITS,
    COMPILE_FLAGS,
    FAST_MATH,
    "tl.disable_data_race_check",
    "tl.disable_buffer_init_check",
)
# These choose among TileLang's own passes, drop a safeguard, allow less precision, or ask for its diagnostics.
_HINTS = {
    "tl": """Simplify UnrollLoop AscendRemoveNoOp ast_print_enable debug_merge_shared_memory_allocations
        disable_loop_unswitching disable_out_of_bound_warning disable_prelower_semantic_check
        disable_safe_memory_legalize disable_shared_memory_reuse disable_shuffle_elect disable_thread_storage_sync
        disable_tma_lower disable_vectorize_256 disable_warp_specialized disable_wgmma dump_ir_path emit_line_directives
        enable_aggressive_shared_memory_merge enable_async_copy enable_auto_warp_specialization
        enable_dump_ir enable_fp32x2_reduction enable_lower_ldgstg enable_lower_ldgstg_predicated
        enable_reducer_plan_verbose enable_vectorize_planner_verbose force_let_inline
        if_stmt_binding_inline_replayable_binds layout_cost_model layout_visualization_enable
        layout_visualization_formats loop_unswitching_allow_non_trivial_else pass_profile pass_profile_threshold_ms
        ptxas_register_usage_level reducer_force_baseline storage_rewrite_detect_inplace
        cpu_parallel cpu_parallel_min_trip
        disable_fast_math enable_ptxas_verbose_output disable_dynamic_tail_split dynamic_alignment""",
    "tir tirx": """Simplify RemoveNoOp UnrollLoop disable_assert disable_cse_tir disable_storage_rewrite
        disable_vectorize enable_debug enable_equiv_terms_in_cse_tir merge_static_smem noalias use_async_copy""",
    "cuda": "kernels_output_dir",
}
_SIMPLIFIER_KEYS = """transitively_prove_inequalities convert_boolean_to_and_of_ors
    apply_constraints_to_boolean_branches propagate_knowns_to_prove_conditional
    propagate_knowns_to_simplify_expressions"""
_KEYS = [
    *_OBEYED,
    *(f"{x}.{name}" for prefixes, names in _HINTS.items() for x in prefixes.split() for name in names.split()),
]
_SPELLED = {re.sub(r"^TIRX", "TIR", key.upper().replace(".", "_")): key for key in _KEYS if not key.startswith("bevel")}
_SPELLED |= {
    "TL_DISABLE_SAFE_MEMORY_ACCESS": "tl.disable_safe_memory_legalize",
    "TL_DUMP_IR_DIR": "tl.dump_ir_path",
    "TIR_DISABLE_CSE": "tirx.disable_cse_tir",
    "TIR_ENABLE_EQUIV_TERMS_IN_CSE": "tir.enable_equiv_terms_in_cse_tir",
    "TIR_ADD_LOWER_PASS": "tirx.add_lower_pass",  # which is refused
    "TL_SIMPLIFY_ENABLE_LET_INLINE": "enable_simplify_let_inline",  # this and the next are keys inside "tl.Simplify"
    **{f"TL_SIMPLIFY_{name.upper()}": name for name in _SIMPLIFIER_KEYS.split()},
}
_OPTIONS = ("out_idx", "target", "pass_configs", "compile_flags")
_HINT_OPTIONS = ("execution_backend", "target_host", "verbose", "debug_root_path", "num_workers")
_FOLLOWS_THE_TENSORS = ("auto", "cuda", "c", "llvm", "ascend", "asc")  # as TileLang names its targets
_FUSION_FLAG = re.compile(r"--?fmad=(true|false)|-ffp-contract=(on|fast|off)")
# Flags for a C++ compiler that optimise, allow less precision, or concern headers, warnings and debugging.
_HINT_FLAG = re.compile(
    r"-[OgwvDUIWG].*|--?(ffast-math|lineinfo|generate-line-info|extra-device-vectorization)|"
    r"--?(std|arch|gencode|gpu-architecture|maxrregcount|ptxas-options|ftz|prec-div|prec-sqrt)(=.*)?|--?(expt|cce)-.*"
)
_TAKES_A_FLAG = ("-Xptxas", "--ptxas-options", "-mllvm", "-gencode", "-arch", "-maxrregcount", "-I", "-D", "-U")


class _Key(str):
    """As a member of an enum of strings."""

    value = property(str.__str__)


class _Keys(type):
    def __getattr__(cls, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _SPELLED:
            raise MissingName(*unknown("`PassConfigKey`", "key", name, _SPELLED, "bad-setting").args)
        return _Key(_SPELLED[name])


class PassConfigKey(metaclass=_Keys):
    """`PassConfigKey.TL_ENABLE_FAST_MATH` is the key "tl.enable_fast_math", and so on for all of TileLang's."""


class TensorSupplyType(enum.Enum):
    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def check_keywords(keywords: Iterable[str]) -> None:
    check_names("the compiler", keywords, (*_OPTIONS, *_HINT_OPTIONS), "option")


def checked(pass_configs: Mapping[str, Any]) -> dict[str, Any]:
    for key in pass_configs:
        if key not in _KEYS:
            raise unknown("`pass_configs`", "key", key, _KEYS, "bad-setting")
    for key, choices in ((FUSE_FLOATS, (True, False)), (AUTO_SCHEDULE, (True, False)), (INDEX_BITS, (32, 64, None))):
        if pass_configs.get(key, choices[0]) not in choices:
            message = f"`{key}` cannot be {pass_configs[key]!r}"
            raise fault("bad-setting", message, f"choose {choices[0]} or {choices[1]}")
    return configs_of_flags(pass_configs.get(COMPILE_FLAGS)) | dict(pass_configs)


def configs_of_flags(flags: str | Iterable[str] | None) -> dict[str, Any]:
    """What flags for TileLang's C++ compiler ask of Bevel."""
    configs, words = {}, iter(shlex.split(flags if isinstance(flags, str) else " ".join(flags or ())))
    for word in words:
        if word in _TAKES_A_FLAG:
            next(words, None)
        elif _FUSION_FLAG.fullmatch(word):
            configs[FUSE_FLOATS] = not word.endswith(("false", "off"))
        elif word.lstrip("-") == "use_fast_math":
            configs[FAST_MATH] = True
        elif not _HINT_FLAG.fullmatch(word):
            message = f"Bevel cannot tell what the compile flag `{word}` would change"
            raise fault("bad-setting", message, "leave it out: Bevel does not run TileLang's C++ compiler")
    return configs


def _approximate(r: Rewriter, op: Op) -> Sequence[Value] | None:
    return r.copy(op, attrs={**op.attrs, "approximate": True}) if "approximate" in op.kind.attrs else None


def source_of(kernel: Kernel, pass_configs: Mapping[str, Any], target: Any) -> Source:
    name = str(target.get("kind", "auto") if isinstance(target, Mapping) else target or "auto").partition(" ")[0]
    pinned = None if name in _FOLLOWS_THE_TENSORS else targets.check_name(name)
    disabled = targets.passes_to_disable(pass_configs.get(DISABLE_PASSES, ()), pinned)
    if not pass_configs.get(AUTO_SCHEDULE, True):
        disabled |= {"auto_schedule"}
    if pass_configs.get(FAST_MATH):
        kernel = rewrite(kernel, _approximate)
    text = to_text(kernel, locations=True)
    return Source(text, lambda: kernel, bool(pass_configs.get(FUSE_FLOATS, True)), disabled, pinned)
