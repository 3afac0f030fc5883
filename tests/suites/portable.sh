# build on Linux what macOS gets, and run the cases and the labs without torch on it
prepare
source packaging/cross.sh
side_environment cross/headers --no-deps "${CROSS_HEADERS[@]}"
venv=$state/portable/venv
[[ -d $venv ]] || python -m venv --system-site-packages --without-pip "$venv"
[[ -f $state/portable/build/build.ninja ]] ||
    CXX=$prefix/bin/c++ quietly cmake -S . -B "$state/portable/build" -G Ninja -DXSPAWN_PORTABLE=ON \
        -DXSPAWN_HEADERS="$cross/headers/include" -DPython_EXECUTABLE="$venv/bin/python"
quietly cmake --build "$state/portable/build" --parallel "$(nproc)"
rm -rf "$venv"/lib/python3*/site-packages/xspawn
quietly cmake --install "$state/portable/build"
quietly python -m compileall -q "$venv"/lib/python3*/site-packages/xspawn
PATH=$venv/bin:$PATH exec "$venv/bin/python" -m pytest tests/suites/platforms.py \
    tests/product/test_everywhere.py "$@"
