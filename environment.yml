name: xspawn
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The kernel. xeus-python 0.19 changes the interpreter's constructor.
  - python=3.12
  - xeus
  - xeus-python=0.18.3
  - xeus-zmq
  - zeromq
  - cppzmq
  - ipython
  - comm
  - cloudpickle
  - nbformat
  # Building
  - cxx-compiler
  - cmake
  - ninja
  - pybind11
  - nlohmann_json
  - xxhash
  - fmt
  - cli11
  # Testing and linting
  - gtest
  - pytest
  - pytest-xdist
  - jupyter_kernel_test
  - nbconvert
  - papermill
  - selenium
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - ruff
  - mypy
  # What the examples, the tests and the benchmarks run
  - jupyterlab
  - ipykernel
  - ipywidgets
  - pytorch=2.13=cpu_generic*
  - accelerate
  - lightning
  - loky
  - matplotlib-base
  - mpi4py
  - mpich
  - numba
  - pandas
  - psutil
  - pydantic
  - scikit-learn
  - tqdm
