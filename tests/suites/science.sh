# run the cases that use scientific libraries, in an environment of their own
prepare
side_environment science $(sed -n 's/^  - //p' tests/suites/science.yml)
# It has the same Python, so the package that has just been built serves there too.
(prefix=$state/science && activate && install_build)
KERNELS_FROM=$state/science exec pytest --science -m science "$@"
