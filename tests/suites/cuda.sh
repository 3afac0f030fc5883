# run the GPU tests on a CUDA build of torch, with stand-ins for the driver and the runtime
prepare
CONDA_OVERRIDE_CUDA=12.9 side_environment cuda python=3.13 'pytorch=2.10=cuda*' accelerate=1.10 \
    ipykernel nbformat pip psutil
source packaging/wheel.sh
install_wheel 3.13 "$state/cuda"
KERNELS_FROM=$state/cuda exec pytest tests/suites/cuda.py "$@"
