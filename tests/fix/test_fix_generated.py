"""`fix` on generated kernels. Triton types both versions, and the reference target runs them with no pass at all."""

import itertools
import runpy

import pytest
from shrinking import for_each
from source_generator import BLOCK, SLOTS, Generator

from bevel.tools.fix.command import fixed
from bevel.tools.fix.finder import Level
from bevel.tools.fix.source_file import SourceFile

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

AWKWARD = [0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1.0, 1e-7]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
OTHERS = [torch.uint8, torch.int64, torch.bool, torch.float64, torch.int8, torch.int32, torch.uint32, torch.int16]


def data(dtype, odds, random):
    """Integers fill their type, so that they wrap in it and are rounded by float32."""
    shape = (BLOCK * BLOCK,)
    if not dtype.is_floating_point:
        numbers = torch.randint(-(2**40), 2**40, shape, generator=random)
        return numbers > 0 if dtype is torch.bool else numbers.to(dtype)
    odd = torch.tensor(AWKWARD)[torch.randint(len(AWKWARD), shape, generator=random)]
    usual = torch.randn(shape, generator=random, dtype=torch.float64)
    return torch.where(torch.rand(shape, generator=random) < odds, odd, usual).to(dtype)


def results(launch, seed, dtypes, flag):
    random, seen = torch.Generator().manual_seed(seed), []
    for (n, k), s in itertools.product([(0, 3), (5, 2), (3, 6), (BLOCK + 1, 0)], [-2.5, float("inf")]):
        out = torch.full((SLOTS * BLOCK * BLOCK,), 7.0, dtype=torch.float64)
        launch(*(data(dtype, 0.3 if s > 0 else 0.02, random) for dtype in dtypes), out, n, k, s, flag, BLOCK)
        seen.append(torch.where(out.isnan(), float("nan"), out).numpy().tobytes())
    return seen


def check(case, level, folder):
    """Returns how many launches were compared."""
    before, after = folder / f"before{case.seed}.py", folder / f"after{case.seed}.py"
    before.write_text(case.text)
    (fixes, withheld, *_), text = fixed(SourceFile(before), level)
    after.write_bytes(text)
    assert fixed(SourceFile(after), level)[1] == text, "a second run changes the kernel"
    if level is Level.EXACT:
        assert len(fixes) + withheld == len(fixed(SourceFile(before), Level.FLOAT32)[0].fixes)
    old, new = (runpy.run_path(str(path))["launch"] for path in (before, after))
    types, compared = OTHERS + FLOATS if level is Level.EXACT else FLOATS, 0
    for turn in range(2 * bool(fixes)):
        first = 2 * case.seed + turn
        launch = case.seed, [types[at % len(types)] for at in (first, first + case.seed % 3 // 2)], bool(turn)
        try:
            want = results(old, *launch)
        except triton.CompilationError:  # as for a division of signed by unsigned
            continue
        assert results(new, *launch) == want, f"with {launch[1:]}, and these fixes: {[fix.reason for fix in fixes]}"
        compared += 1
    return compared


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("level", "share"), [(Level.EXACT, 5), (Level.FLOAT32, 15)])
def test_fixes_keep_every_bit(level, share, tmp_path, monkeypatch, request):
    monkeypatch.setenv("BEVEL_TARGET", "reference")
    count, compared = request.config.getoption("kernels") // share, []
    for_each(Generator, range(count))(lambda case: compared.append(check(case, level, tmp_path)))
    assert sum(compared) >= count // 2
