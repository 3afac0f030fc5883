# run CPython 3.11's own spawn tests in the kernel and without it, and compare (needs Debian 12)
[[ $python_version == 3.11 ]] || DEV_PYTHON=3.11 exec ./dev cpython "$@"
prepare
debian_packages libpython3.11-testsuite
PYTHONPATH=tests exec python tests/suites/cpython.py "$state/cpython" "$@"
