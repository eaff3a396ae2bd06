#!/bin/sh
# Create a link to an interpreter that can create virtual environments: install_python.sh VERSION LINK
# The interpreter is pythonVERSION on PATH. Without one, conda-forge's is installed in LINK.conda.
set -eu
version=$1 link=$2
mkdir -p "$(dirname "$link")"
if ! executable=$("python$version" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null); then
    if ! command -v micromamba >/dev/null; then
        echo "This suite requires python$version with its venv module on PATH, or micromamba to install it." >&2
        exit 1
    fi
    prefix=$(realpath "$link.conda")
    micromamba create -q -y -p "$prefix" -c conda-forge "python=$version"
    executable=$prefix/bin/python$version
fi
ln -sf "$(realpath "$executable")" "$link"
