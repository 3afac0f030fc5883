# Builds every wheel on Debian, and then tries each on its own system.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    name: Build for ${{ matrix.system }}
    runs-on: ubuntu-24.04
    # The builds take ZeroMQ's source and Wine from Debian.
    container: debian:12
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - system: linux
            command: wheel
          # The real runner below runs the tests, so Wine only has to find them.
          - system: windows
            command: windows --collect-only --quiet
          - system: macos
            command: macos
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ./dev ${{ matrix.command }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.system }}
          path: dist/*.whl
          if-no-files-found: error

  # The workflow "Tests" runs the acceptance notebooks on Linux. This job runs each wheel's self-test.
  linux:
    name: Linux, Python ${{ matrix.python }}
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheels-linux
          path: dist
      - env:
          VERSION: ${{ matrix.python }}
        run: python -m pip install dist/xspawn-*-cp"${VERSION/./}"-*.whl
      - run: xspawn doctor

  cases:
    name: ${{ matrix.name }}
    needs: build
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Windows
            runner: windows-2022
            system: windows
            install: dist/*.whl
            more: tests/suites/windows.py
          - name: macOS
            runner: macos-15
            system: macos
            install: dist/*.whl
          - name: macOS, from source
            runner: macos-15
            system: macos
            install: .
    steps:
      - if: matrix.system == 'windows'
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: wheels-${{ matrix.system }}
          path: dist
      - run: python -m pip install ${{ matrix.install }} matplotlib nbclient numpy psutil pytest pytest-xdist tqdm
      # One test for Windows needs its folder on another drive than Python's, as RUNNER_TEMP is.
      - run: >-
          python -m pytest --numprocesses=2 --basetemp "$RUNNER_TEMP/pytest"
          tests/suites/platforms.py tests/product/test_everywhere.py ${{ matrix.more }}
