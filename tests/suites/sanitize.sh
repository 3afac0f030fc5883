# run the C++ tests under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer
mkdir -p "$state"
make_environment environment_file "$build"
activate
for sanitizers in address,undefined thread; do
    folder=$state/sanitize-${sanitizers%,*}
    say "building with -fsanitize=$sanitizers"
    CXX=$prefix/bin/c++ quietly cmake -S "$root" -B "$folder" -G Ninja -DCMAKE_PREFIX_PATH="$prefix" \
        -DPython_EXECUTABLE="$prefix/bin/python" -DXSPAWN_TESTS=ON -DXSPAWN_KERNEL=OFF \
        -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-g1 -fsanitize=$sanitizers -fno-sanitize-recover=all"
    quietly cmake --build "$folder" --parallel "$(nproc)" --target xspawn-tests
    # The sanitizers' memory layout does not fit every randomised address space.
    TSAN_OPTIONS=halt_on_error=1 setarch -R "$folder/xspawn-tests" --gtest_brief=1 "$@"
done
