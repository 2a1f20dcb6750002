#!/bin/sh
# The images' first step: fedgd's dependencies into /opt/venv, with the CPU build of torch.
# Wheels that lie in the working directory are used in place of any package index.
set -eu
python -m venv /opt/venv
python -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
  <pyproject.toml >requirements.txt
install="/opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check -c constraints.txt"
if ls ./*.whl >/dev/null 2>&1; then
  install="$install --no-index --find-links ."
else
  $install --no-deps --index-url "$TORCH_INDEX" torch
fi
$install -r requirements.txt 'setuptools>=77'
