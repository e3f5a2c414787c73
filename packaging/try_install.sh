#!/bin/bash
# Installs Bevel as users do, into new environments outside the checkout, and tries it there. It takes the last commit.
set -euo pipefail
unset PYTHONPATH
python=${PYTHON:-python3} root=$(git rev-parse --show-toplevel) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export BEVEL_CACHE_DIR=$work/cache TRITON_CACHE_DIR=$work/triton PIP_DISABLE_PIP_VERSION_CHECK=1
git clone --quiet "$root" "$work/clone"
cd "$work"

try() { # an environment, and a folder of examples
    "$1/bin/pip" check
    for example in clone/examples/"$2"/*.py; do "$1/bin/python" "$example"; done
    "$1/bin/bevel" check --report "$1.json" "clone/examples/$2/softmax.py"
    "$1/bin/bevel" trace --html "$1.html" "clone/examples/$2/add.py"
    grep -q '"kernels":\[{' "$1.html"
    "$1/bin/bevel" explain "clone/examples/$2/add.py" >/dev/null
    "$1/bin/bevel" fix --diff clone/examples >/dev/null
    for target in cuda ascend-a2; do "$1/bin/bevel" compile --target $target "clone/examples/$2/add.py" >/dev/null; done
    for command in "" run check fix explain trace compile opt passes doctor cache; do
        "$1/bin/bevel" $command --help >/dev/null
    done
    "$1/bin/bevel" doctor
}

echo "== The sdist, and the wheel made from it, hold the tracked files and no others"
"$python" -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir dist clone >/dev/null
diff <(git -C clone ls-files | sort) <(tar -tzf dist/*.tar.gz | cut -d/ -f2- | grep -vx PKG-INFO | sort)
diff <(git -C clone/src ls-files | sort) <(tools/bin/python -m zipfile -l dist/*.whl | grep -o '^bevel/[^ ]*' | sort)

echo "== The wheel, with the oldest dependencies that it allows, and neither PyTorch nor Triton"
"$python" -m venv oldest
oldest/bin/pip install --quiet dist/*.whl $(grep '^dependencies' clone/pyproject.toml | grep -o '[a-z_]*>=[0-9.]*' | tr '>' '=')
try oldest tile

echo "== From git, with the newest dependencies and Triton"
"$python" -m venv newest
newest/bin/pip install --quiet --upgrade pip # older ones take no file URL after an `@`
newest/bin/pip install --quiet "${TORCH:-torch}"
newest/bin/pip install --quiet "bevel[triton] @ git+file://$work/clone"
try newest triton
echo "Every installation works."
