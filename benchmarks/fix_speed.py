"""Times `bevel fix --diff` against `ast.parse` and `compile` on the same files: python fix_speed.py FOLDER...

Both are CPU time. The command's includes starting Python and reading the files; the baseline's includes neither.
"""

import ast
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path


def parse_and_compile(texts: list[bytes]) -> float:
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        for text in texts:
            compile(ast.parse(text), "<file>", "exec")
    return time.process_time() - start


def fix(folder: str) -> tuple[float, str]:
    start = os.times()
    done = subprocess.run([sys.executable, "-m", "bevel", "fix", "--diff", folder], capture_output=True, check=True)
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return seconds, " ".join(done.stderr.decode().splitlines()[-2:])


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    for folder in sys.argv[1:]:
        texts = [path.read_bytes() for path in Path(folder).rglob("*.py")]
        baseline, (seconds, summary) = parse_and_compile(texts), fix(folder)
        print(
            f"{Path(folder).name}: {seconds:.1f} s against {baseline:.1f} s, {seconds / baseline:.1f} times. {summary}"
        )
