# compile and link the wheel for macOS on arm64, which nothing here can run
source packaging/wheel.sh
source packaging/cross.sh
build_macos_wheel
exec "$cross/tools/bin/python" tests/suites/macos.py dist/xspawn-*-macosx_*.whl
