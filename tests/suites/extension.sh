# run every case, and the extension's own tests, in ipykernel with %load_ext xspawn
prepare
exec pytest --soak -m extension "$@"
