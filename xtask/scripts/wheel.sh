#!/bin/bash
# Packs fabrun and the agents in the folder $1 as a Python wheel, in the folder $2.
# pip installs them side by side in bin/, and the examples in share/fabrun/.
set -euo pipefail
binaries=$(cd "$1" && pwd) destination=$(cd "$2" && pwd) work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/../.."

case $(uname -sm) in
"Darwin arm64") platforms=(macosx_11_0_arm64) ;;
"Darwin x86_64") platforms=(macosx_10_12_x86_64) ;;
# Only a static binary runs with any C library.
*) if ldd "$binaries/fabrun" &>/dev/null; then
    platforms=("linux_$(uname -m)")
else
    platforms=({manylinux_2_17,musllinux_1_1}_"$(uname -m)")
fi ;;
esac
# Python writes 1.0.0-rc.1 as 1.0.0rc1.
version=$("$binaries/fabrun" --version | sed -E 's/.* //; s/-([a-z]+)\.?/\1/')
data=$work/wheel/fabrun-$version.data info=$work/wheel/fabrun-$version.dist-info
mkdir -p "$data/scripts" "$data/data/share/fabrun" "$info/licenses"
find "$binaries" -maxdepth 1 -type f \( -name fabrun -o -name fabrun-agent -o -name 'fabrun-agent-linux-*' \) \
    -exec install {} "$data/scripts" \;
git ls-files examples | tar -cf - -T - | tar -xf - -C "$data/data/share/fabrun"
cp LICENSE "$info/licenses"
[[ ! -e $binaries/NOTICE ]] || cp "$binaries/NOTICE" "$info/licenses"

{
    printf '%s\n' "Metadata-Version: 2.4" "Name: fabrun" "Version: $version" "License-Expression: Apache-2.0"
    printf '%s\n' "Summary: Multi-node GPU training from one YAML file" "Description-Content-Type: text/markdown"
    (cd "$info/licenses" && printf 'License-File: %s\n' *)
    echo && cat README.md
} >"$info/METADATA"
{
    printf '%s\n' "Wheel-Version: 1.0" "Generator: fabrun" "Root-Is-Purelib: false"
    printf 'Tag: py3-none-%s\n' "${platforms[@]}"
} >"$info/WHEEL"

# PyPA's tool writes RECORD, and names the file after its tags.
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet --disable-pip-version-check wheel==0.48.0
rm -f "$destination"/fabrun-*.whl
"$work/tools/bin/wheel" pack --dest-dir "$destination" "$work/wheel"
