# run the cases that need many more libraries, in an environment of their own
prepare
exec pytest --libraries -m libraries "$@"
