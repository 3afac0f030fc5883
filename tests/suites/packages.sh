# install by CMake, conda recipe, wheel and git URL into new environments, and use each
prepare
side_environment rattler rattler-build
CONDA_TOOL=$(conda_tool) RATTLER_BUILD=$state/rattler/bin/rattler-build \
    exec pytest --numprocesses=0 tests/suites/packages.py "$@"
