# build the wheel for Windows, and run its tests under Wine; with "bench", measure a start
source packaging/wheel.sh
source packaging/cross.sh
build_windows_wheel
start_wine
# With a console, as under Jupyter: Wine's server can crash if a process is killed while it opens its
# own. And Python does not start under Wine if its output is a file.
in_console='import subprocess as s, sys; sys.exit(s.call([sys.executable, *sys.argv[1:]], stdout=sys.stdout, stderr=sys.stdout, creationflags=s.CREATE_NO_WINDOW))'
windows() { wine python -c "$in_console" "$@" 2>&1 </dev/null | cat; }
quietly windows -m pip install --no-index --no-deps --force-reinstall dist/xspawn-*-cp313-win_amd64.whl
if [[ ${1:-} == bench ]]; then
    cd tests && windows -m bench.ready
else
    windows -m pytest -p no:cacheprovider --numprocesses=2 tests/suites/{platforms,windows}.py \
        tests/product/test_everywhere.py "$@"
fi
