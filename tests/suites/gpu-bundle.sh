# make dist/gpu-bundle/, which runs the GPU checks where there is only Python 3.12, torch and pytest
source packaging/wheel.sh
build_wheels 3.12
make_wheelhouse 3.12
bundle=$root/dist/gpu-bundle
rm -rf "$bundle"
mkdir -p "$bundle"/{wheels,tests/suites,tests/cases}
cp "$wheel_state"/house3.12/*.whl dist/xspawn-*-cp312-*.whl "$bundle/wheels"
cp packaging/gpu_bundle.sh "$bundle/run.sh"
cp tests/{harness,conftest,test_cases,test_launch,test_sharded}.py "$bundle/tests"
cp tests/suites/cuda.py "$bundle/tests/suites"
cp -r tests/cases/{ranks,sharded,training} "$bundle/tests/cases"
cp -r tests/bench "$bundle/tests"
du -sh "$bundle"
