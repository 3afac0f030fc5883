# 30 kernels do lab 1 at once, as several users; prints the memory per seat (needs root)
prepare
exec pytest --numprocesses=0 --capture=no tests/suites/class.py "$@"
