# Builds the extension for Windows and macOS, and sets up Wine. Sourced by ./dev, which defines the helpers.
cross=$state/cross
CROSS_HEADERS=(nlohmann_json fmt cli11 xxhash pybind11-global)

cross_tools() {
    mkdir -p "$cross"
    side_environment cross/headers --no-deps "${CROSS_HEADERS[@]}"
    side_environment cross/tools python=3.13 gxx_win-64=15 cmake ninja scikit-build-core python-build wheel
}

# cross_wheel SYSTEM TAG INCLUDE [CMAKE_DEFINITION...]: the wheel for Python 3.13, into dist/
cross_wheel() (
    local system=$1 tag=$2 include=$3 work=$cross/$1
    shift 3
    say "building the $tag wheel"
    export PATH=$cross/tools/bin:$PATH
    rm -rf "$work"/{raw,licenses}
    mkdir -p "$work/licenses"
    copy_licenses "$cross/headers" "$work/licenses" "${CROSS_HEADERS[@]}"
    if [[ $system == Windows ]]; then
        cp -r "$cross/tools/share/licenses/libstdc++" "$work/licenses"
        copy_licenses "$cross/tools" "$work/licenses" mingw-w64-ucrt-x86_64-winpthreads-git
    fi
    set -- CMAKE_SYSTEM_NAME="$system" XSPAWN_HEADERS="$cross/headers/include" \
        XSPAWN_PYTHON_HEADERS="$include" XSPAWN_LICENSES="$work/licenses" "$@"
    quietly python -m build --wheel --no-isolation --skip-dependency-check --outdir "$work/raw" \
        -Cbuild-dir="$work/cmake" -Cbuild.tool-args={-k0,"-j$(nproc)"} "${@/#/-Ccmake.define.}" "$root"
    quietly wheel tags --remove --platform-tag "$tag" "$work"/raw/*.whl
    mkdir -p "$root/dist"
    mv "$work"/raw/*.whl "$root/dist"
)

# conda-forge has Windows builds of numpy and tornado for Python 3.13 alone.
windows_python() {
    CONDA_OVERRIDE_WIN=10 side_environment cross/python-windows --platform win-64 python=3.13 \
        ipykernel nbformat nbclient numpy tqdm pip psutil pytest pytest-xdist
}

build_windows_wheel() {
    cross_tools
    windows_python
    cross_wheel Windows win_amd64 "$cross/python-windows/include" \
        CMAKE_CXX_COMPILER="$cross/tools/bin/x86_64-w64-mingw32-g++" \
        XSPAWN_PYTHON_LIBRARY="$cross/python-windows/python313.dll"
}

build_macos_wheel() {
    cross_tools
    need_zig
    CONDA_OVERRIDE_OSX=13.3 side_environment cross/python-macos --platform osx-arm64 python=3.13
    local tool
    for tool in 'c++ -target aarch64-macos.13.3' ar ranlib; do # CMake takes each as one word.
        printf '#!/bin/sh\nexec %s %s "$@"\n' "$cross/zig/bin/zig" "$tool" >"$cross/zig/${tool%% *}"
        chmod +x "$cross/zig/${tool%% *}"
    done
    ZIG_GLOBAL_CACHE_DIR=$cross/zig/cache cross_wheel Darwin macosx_14_0_arm64 \
        "$cross/python-macos/include/python3.13" CMAKE_CXX_COMPILER="$cross/zig/c++" \
        CMAKE_AR="$cross/zig/ar" CMAKE_RANLIB="$cross/zig/ranlib" CMAKE_STRIP=true CMAKE_INSTALL_NAME_TOOL=true
}

# From here on, `wine python` is a Windows Python.
start_wine() {
    debian_packages wine wine64
    windows_python
    local home=$cross/python-windows
    export WINEPREFIX=$cross/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=' LC_ALL=C.UTF-8
    if [[ ! -f $WINEPREFIX/done ]]; then
        quietly wineboot --init
        quietly wine reg add 'HKCU\Software\Wine' /v Version /d win10 /f
        quietly wine reg add 'HKLM\Software\Microsoft\Windows NT\CurrentVersion\AeDebug' /v Debugger /d '' /f
        # Rust's libraries, which nbformat needs, ask for one function that Wine 8 lacks.
        printf 'LIBRARY bcryptprimitives\nEXPORTS ProcessPrng=advapi32.SystemFunction036\n' >"$cross/prng.def"
        quietly "$cross/tools/bin/x86_64-w64-mingw32-gcc" -shared "$cross/prng.def" \
            -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
        wineserver --wait
        touch "$WINEPREFIX/done"
    fi
    # Wine's own ucrtbase aborts in numpy's import, and _wmi in platform.platform().
    rm -f "$home/DLLs/_wmi.pyd"
    WINEDLLOVERRIDES+=';ucrtbase=n,b'
    home=Z:${home//\//\\}
    export WINEPATH="$home;$home\\Library\\bin;$home\\Scripts"
}
