# run those tests of ./dev libraries that guard the most common uses, as CI does
DEV_LIBRARIES=1 prepare
exec pytest --libraries -m mainstream "$@"
