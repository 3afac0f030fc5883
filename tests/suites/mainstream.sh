# run those tests of ./dev libraries that guard the most common uses, as CI does
DEV_LIBRARIES=1 prepare
mapfile -t chosen < <(grep '^tests/' tests/suites/mainstream.txt)
exec pytest --libraries "${chosen[@]}" "$@"
