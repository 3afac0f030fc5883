# Builds self-contained manylinux wheels into dist/. Sourced by ./dev, which defines the helpers.
wheel_state=$state/wheel
tools=$wheel_state/tools
archives=$wheel_state/archives
HEADERS=(nlohmann_json fmt cli11 cppzmq pybind11 xxhash)

# conda-forge has no archives of ZeroMQ and libsodium, and its shared ZeroMQ needs a new system.
fetch_debian_sources() {
    local apt=(apt-get -o "Dir::State::lists=$1/lists" -o "Dir::Cache=$1/cache")
    local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    [[ -f $keyring ]] ||
        { say "building wheels needs Debian 12 or later, for the source of ZeroMQ"; exit 1; }
    debian_packages dpkg-dev
    mkdir -p "$1"/{lists/partial,cache}
    # apt names Debian's own mirrors, in whichever file and format they are configured. It needs
    # their release files for that. Another repository that fails to update does not matter.
    "${apt[@]}" update >"$1/update.log" 2>&1 || true
    "${apt[@]}" indextargets --format "deb-src [signed-by=$keyring] \$(REPO_URI) \$(RELEASE) main" \
        'Created-By: Packages' 'Origin: Debian' 'Component: main' | sort -u >"$1/sources.list"
    [[ -s $1/sources.list ]] || { say "apt reaches no Debian mirror; see $1/update.log"; exit 1; }
    apt+=(-o "Dir::Etc::sourcelist=$1/sources.list" -o Dir::Etc::sourceparts=-)
    quietly "${apt[@]}" update
    (cd "$1" && quietly "${apt[@]}" source zeromq3 libsodium)
}

build_archives() {
    [[ ! -f $archives/done ]] || return 0
    say "building ZeroMQ and libsodium"
    local sources=$wheel_state/sources
    rm -rf "$sources" "$archives"
    fetch_debian_sources "$sources"
    (
        cd "$sources"/libsodium-*/
        quietly autoreconf --install
        quietly ./configure --prefix="$archives" --disable-shared --with-pic --enable-minimal \
            --disable-dependency-tracking
        quietly make -C src install -j "$(nproc)"
        install -D LICENSE "$archives/licenses/libsodium/LICENSE"
        cd "$sources"/zeromq3-*/
        quietly cmake -B out -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_POLICY_VERSION_MINIMUM=3.5 \
            -DCMAKE_INSTALL_PREFIX="$archives" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_PREFIX_PATH="$archives" \
            -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DENABLE_CURVE=ON -DWITH_LIBSODIUM=ON \
            -D{BUILD_SHARED,BUILD_TESTS,ENABLE_WS,ENABLE_DRAFTS,WITH_TLS,WITH_LIBBSD,WITH_DOCS}=OFF
        grep -q 'define ZMQ_USE_LIBSODIUM' out/platform.hpp || { say "ZeroMQ lacks libsodium"; exit 1; }
        quietly cmake --build out --target install
        install -D -t "$archives/licenses/zeromq" COPYING* debian/copyright
    )
    touch "$archives/done"
}

# copy_licenses ENVIRONMENT INTO PACKAGE...
copy_licenses() {
    local environment=$1 into=$2 name unpacked
    shift 2
    for name; do
        unpacked=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' \
            "$environment/conda-meta/$name"-[0-9]*.json)
        cp -rT "$unpacked/info/licenses" "$into/$name"
    done
}

build_wheel() {
    local version=$1 python=$wheel_state/python$1 work=$wheel_state/build$1 kernel=ON
    local specs=("python=$version" scikit-build-core python-build)
    # xeus-python is not to be had for 3.13.
    if [[ $version == 3.13 ]]; then kernel=OFF; else specs+=(xeus-python=0.18.3); fi
    side_environment "wheel/python$version" "${specs[@]}"
    say "building the wheel for Python $version"
    rm -rf "$work"/{raw,licenses}
    mkdir -p "$work"
    cp -r "$archives/licenses" "$work/licenses"
    copy_licenses "$tools" "$work/licenses" "${HEADERS[@]}"
    cp -r "$tools/share/licenses/libstdc++" "$work/licenses"
    if [[ $kernel == ON ]]; then
        copy_licenses "$tools" "$work/licenses" openssl libuuid
        copy_licenses "$python" "$work/licenses" xeus xeus-zmq xeus-python
        side_environment wheel/inside --no-deps pybind11_json # Compiled into xeus-python.
        copy_licenses "$wheel_state/inside" "$work/licenses" pybind11_json
    fi
    XSPAWN_KERNEL=$kernel quietly "$python/bin/python" -m build --wheel --no-isolation \
        --skip-dependency-check --outdir "$work/raw" -Cbuild-dir="$work/cmake" \
        -Ccmake.define.XSPAWN_SELF_CONTAINED=ON -Ccmake.define.XSPAWN_LICENSES="$work/licenses" \
        -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache -Cbuild.tool-args="-j$(nproc)" "$root"
    rm -f "$root/dist/xspawn"-*-"cp${version/./}"-*.whl
    LD_LIBRARY_PATH=$tools/lib quietly auditwheel repair --plat manylinux_2_28_x86_64 \
        --wheel-dir "$root/dist" "$work"/raw/*.whl
}

wheel_tools() {
    mkdir -p "$wheel_state"
    side_environment wheel/tools python=3.12 gxx_linux-64=15 sysroot_linux-64=2.28 cmake ninja make \
        autoconf automake libtool ccache auditwheel patchelf wheel libopenssl-static "${HEADERS[@]}"
}

# build_wheels VERSION...
build_wheels() (
    wheel_tools
    local compiler=$tools/bin/x86_64-conda-linux-gnu version
    export PATH=$tools/bin:$PATH CC=$compiler-gcc CXX=$compiler-g++ CCACHE_DIR=$wheel_state/ccache \
        CMAKE_PREFIX_PATH=$archives:$tools
    build_archives
    for version; do build_wheel "$version"; done
)

# install_wheel VERSION ENVIRONMENT
install_wheel() {
    build_wheels "$1"
    quietly "$2/bin/python" -m pip uninstall --yes xspawn
    quietly "$2/bin/python" -m pip install --no-index "$root/dist/xspawn"-*-"cp${1/./}"-*.whl
}

# make_wheelhouse VERSION: the wheels that xspawn's needs, in $wheel_state/house$VERSION
make_wheelhouse() {
    local house=$wheel_state/house$1
    [[ ! -f $house/done ]] || return 0
    wheel_tools
    side_environment "wheel/needs$1" "python=$1" ipykernel nbformat packaging
    PATH=$tools/bin:$PATH quietly "$wheel_state/needs$1/bin/python" -P "$root/packaging/wheelhouse.py" \
        "$house" comm ipykernel ipython nbformat
    touch "$house/done"
}
