# run the cases that need many more libraries, in an environment of their own
DEV_LIBRARIES=1 prepare
exec pytest --libraries -m libraries "$@"
