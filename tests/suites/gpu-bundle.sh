# make dist/gpu-bundle/, which runs the GPU checks where there is only Python 3.12, torch and pytest
source packaging/wheel.sh
build_wheels 3.12
make_wheelhouse 3.12
bundle=$root/dist/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle"/{wheels,tests/cases}
cp "$wheel_state"/house3.12/*.whl dist/xspawn-*-cp312-*.whl "$bundle/wheels"
cp packaging/gpu_bundle.sh "$bundle/run.sh"
cp --parents tests/{harness,conftest}.py tests/product/{__init__,test_cases}.py \
    tests/ranks/{__init__,test_launch,test_sharded}.py tests/suites/cuda.py "$bundle"
cp -r tests/cases/{gpu,ranks,sharded,training} "$bundle/tests/cases"
cp -r tests/bench "$bundle/tests"
du -sh "$bundle"
