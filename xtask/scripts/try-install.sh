#!/bin/bash
# Installs the committed fabrun with cargo, from the archive and with pip, and runs the quick start with each,
# outside the checkout. Arguments are more examples to run, such as examples/ddp/train.dstack.yml.
set -euo pipefail
cd "$(dirname "$0")/../.."
repository=$PWD place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT

cargo install --locked --git "file://$repository" --root "$place/cargo" --target-dir "${CARGO_TARGET_DIR:-target}" fabrun
tar -xzf "$(cargo xtask dist)" -C "$place" --strip-components 1
python3 -m venv "$place/venv"
"$place/venv/bin/pip" install --no-index "${CARGO_TARGET_DIR:-target}"/dist/*.whl
cd "$place"
for fabrun in "$place/cargo/bin/fabrun" "$place/fabrun" "$place/venv/bin/fabrun"; do
    FABRUN_HOME=$(mktemp -d -p "$place")
    export FABRUN_HOME
    status=0
    for example in examples/hello/hello.dstack.yml "$@"; do
        "$fabrun" apply -y -f "$example" || status=$?
    done
    "$fabrun" ps -a && "$fabrun" logs hello | grep 'node 1 of 2' && "$fabrun" ui --no-browser || status=$?
    "$fabrun" server stop
    ((status == 0))
done
