# launch through a real one-node Slurm (needs root and Debian)
prepare
debian_packages slurm-wlm munge iproute2
exec pytest --numprocesses=0 tests/suites/slurm.py "$@"
