# install by wheel, sdist, git URL, CMake and conda recipe into new environments, and use each
prepare
source packaging/wheel.sh
for version in ${WHEELS:-3.11 3.12 3.13 3.14}; do
    build_wheels "$version"
    make_wheelhouse "$version"
    side_environment "wheel/torch$version" "python=$version" 'pytorch=*=cpu_generic*' numpy
done
side_environment rattler rattler-build
WHEEL_STATE=$wheel_state CONDA_TOOL=$(conda_tool) RATTLER_BUILD=$state/rattler/bin/rattler-build \
    exec pytest --numprocesses=0 tests/suites/{wheels,packages}.py "$@"
