# run the cases on the wheel where Colab's versions are: Python 3.13, IPython 7 and ipykernel 6.17
prepare
side_environment colab python=3.13 ipykernel=6.17.1 jupyter_client=7.4.9 'traitlets<5.10' comm=0.1.3 \
    nbformat=5.7.0 backcall pickleshare decorator setuptools pip 'pytorch=*=cpu*' accelerate lightning \
    ipywidgets nbclient loky matplotlib-base mpi4py mpich numba pandas psutil pydantic scikit-learn tqdm
# It is pure Python, and conda-forge has it only for old Pythons.
side_environment ipython7 --no-deps 'ipython=7.33.0=py39*'
site=$state/colab/lib/python3.13/site-packages
rm -rf "$site"/{IPython,ipython-*}
cp -r "$state"/ipython7/lib/python3.9/site-packages/{IPython,ipython-*} "$site"
chmod +x "$state"/colab/bin/torch_shm_manager # The package of torch 2.14.1 lacks this permission.
source packaging/wheel.sh
install_wheel 3.13 "$state/colab"
# IPython 7's %autoreload does not load on Python 3.13.
KERNELS_FROM=$state/colab exec pytest --soak tests/suites/hosted.py tests/product/test_cases.py \
    -m 'extension and not autoreload' "$@"
