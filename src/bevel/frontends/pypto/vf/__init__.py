"""The namespace `vf`, whose functions write the register machine's instructions."""

from bevel.frontends.pypto.calls import Namespace
from bevel.frontends.pypto.tracer.expressions import BUILTINS
from bevel.frontends.pypto.vf import arithmetic, lanes, loads, stores
from bevel.frontends.pypto.vf.calls import FUNCTIONS

__all__ = ["VF", "arithmetic", "lanes", "loads", "stores"]

VF = BUILTINS["vf"] = Namespace("vf", FUNCTIONS)  # a reserved name, which programs do not import
