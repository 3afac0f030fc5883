# run the cases that use scientific libraries, in an environment of their own
prepare
side_environment science $(sed -n 's/^  - //p' tests/suites/science.yml)
# It has the same Python, so the package that has just been built serves there too.
rm -rf "$state/science/lib/python$python_version/site-packages/xspawn"
quietly cmake --install "$build" --prefix "$state/science"
KERNELS_FROM=$state/science exec pytest --science -m science "$@"
