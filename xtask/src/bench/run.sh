#!/bin/sh
# Runs Weftline's benchmarks. It takes the options of `cargo xtask bench`: see `./run --help`.
set -eu
here=$(cd "$(dirname "$0")" && pwd)

# Compute hosts often have a GPU's Vulkan driver but not the loader.
if [ -d "$here/loader" ] && ! PATH=$PATH:/sbin ldconfig -p 2>/dev/null | grep -q 'libvulkan\.so\.1'; then
    export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$here/loader"
fi
export WEFTLINE_BENCH_BINARY="$here/weftline"
export WEFTLINE_BENCH_MODELS="${WEFTLINE_BENCH_MODELS:-$here/models}"
exec "$here/xtask" bench "$@"
