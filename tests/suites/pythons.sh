# run the tests on Python 3.11, 3.12 and 3.14; DEV_PYTHON=3.11 ./dev test runs one
failed=()
for version in 3.11 3.12 3.14; do
    say "Python $version"
    DEV_PYTHON=$version ./dev test --half=both "$@" || failed+=("$version")
done
((${#failed[@]} == 0)) || { say "failed on Python ${failed[*]}"; exit 1; }
