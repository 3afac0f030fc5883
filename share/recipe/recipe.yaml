# rattler-build needs --experimental for load_from_file.
context:
  version: ${{ load_from_file("../../pyproject.toml").project.version }}

package:
  name: xspawn
  version: ${{ version }}

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    - >-
      cmake -B build -G Ninja $CMAKE_ARGS -DCMAKE_BUILD_TYPE=Release
      -DCMAKE_INSTALL_PREFIX="$PREFIX" -DPython_EXECUTABLE="$PYTHON"
    - cmake --build build --parallel "$CPU_COUNT"
    - cmake --install build

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake
    - ninja
  host:
    - python
    - cli11
    - cppzmq
    - fmt
    - nlohmann_json
    - openssl
    - pybind11
    - xeus
    - xeus-python ==0.18.3
    - xeus-zmq
    - xxhash
    - zeromq
  run:
    - python
    - comm
    - ipykernel >=6.17.1
    - ipython >=9
    - nbformat
    # The kernel derives from its classes.
    - xeus-python ==0.18.3

tests:
  - script:
      - python -c "import xspawn._core"
      - xspawn-kernel --version

about:
  summary: A Jupyter kernel in which multiprocessing just works
  license: BSD-3-Clause
  license_file: LICENSE
