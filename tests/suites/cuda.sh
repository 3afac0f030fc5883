# run the GPU tests on a CUDA build of torch, with stand-ins for the driver and the runtime
prepare
# That torch is for another Python, so it gets its own build of the bindings. Its kernel is
# ipykernel with the extension, since what concerns GPUs is the same in both kernels.
CONDA_OVERRIDE_CUDA=12.9 side_environment cuda python=3.13 'pytorch=2.10=cuda*' accelerate=1.10 \
    lightning ipykernel nbformat cloudpickle psutil
if [[ ! -f $state/build-cuda/build.ninja ]]; then
    CXX=$prefix/bin/c++ quietly cmake -S "$root" -B "$state/build-cuda" -G Ninja \
        -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DXSPAWN_KERNEL=OFF \
        -DCMAKE_PREFIX_PATH="$prefix" -DPython_EXECUTABLE="$state/cuda/bin/python"
fi
quietly cmake --build "$state/build-cuda" --parallel "$(nproc)"
rm -rf "$state"/cuda/lib/python3.13/site-packages/xspawn
quietly cmake --install "$state/build-cuda"
KERNELS_FROM=$state/cuda exec pytest tests/suites/cuda.py "$@"
