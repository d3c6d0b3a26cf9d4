# Builds the wheel, and tests it as a user would have it installed. Sourced by ./run.

wheel_tools=(auditwheel==6.8.2 nanobind==3.1.0 patchelf==0.19.3.0 scikit-build-core==1.2.1 uv==0.13.15)
test_requirements=(
  grpcio==1.86.1 matplotlib==3.11.2 protobuf==7.37.1 pytest==9.2.0 pytest-timeout==2.4.0
  transformers==5.25.1 types-psutil==7.2.2.20261217 vllm==0.35.0
)
older_vllm_releases=(0.33.0 0.34.0)

wheel_bin=${cache_dir:?}/wheel/bin
test_python=$PWD/build-wheel/venv/bin/python

# Leaves one wheel in build-wheel/dist, with the shared libraries that it needs inside it, under
# names that no other package's can have. build-wheel/ lies beside build/ so that both hit ccache.
make_wheel() {
  install_packages python3-dev
  install_python_tools wheel "${wheel_tools[@]}"
  rm -rf build-wheel/plain build-wheel/dist
  CXX=${CXX:-c++} CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    "$wheel_bin/pip" wheel . --quiet --disable-pip-version-check --no-build-isolation --no-deps \
    --wheel-dir build-wheel/plain -C build-dir=build-wheel \
    -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
    -C cmake.define.KVDEPOT_CUDA="${KVDEPOT_CUDA:-AUTO}" -C cmake.define.KVDEPOT_WERROR="${CI:-OFF}"
  PATH=$wheel_bin:$PATH auditwheel repair --wheel-dir build-wheel/dist build-wheel/plain/*.whl \
    2>build-wheel/auditwheel.log || { cat build-wheel/auditwheel.log >&2 && return 1; }
}

# vLLM and torch take 9 GB, so all checkouts share them. Each has its own environment for its wheel.
install_wheel() {
  local shared=$cache_dir/test uv=("$wheel_bin/uv" --quiet)
  "${uv[@]}" venv --allow-existing --python "$wheel_bin/python" "$shared"
  "${uv[@]}" pip install --python "$shared" "${test_requirements[@]}"
  "${uv[@]}" venv --clear --python "$wheel_bin/python" build-wheel/venv
  "${uv[@]}" pip install --python build-wheel/venv --no-deps build-wheel/dist/*.whl
  local packages=(build-wheel/venv/lib/python*/site-packages)
  echo "$shared"/lib/python*/site-packages >"${packages[0]}/shared.pth"
}

test_wheel() {
  make_wheel
  install_wheel
  (cd tests/python && "$test_python" -m pytest "$@")
}

# An older release goes in front of the newest on the path, and uses that one's dependencies.
test_engines() {
  local tests=("$PWD"/tests/python/test_vllm_*.py) release
  test_wheel "${tests[@]}" "$@"
  for release in "${older_vllm_releases[@]}"; do
    echo "run: testing with vLLM $release" >&2
    "$wheel_bin/uv" --quiet pip install --python "$test_python" --no-deps \
      --target "$cache_dir/vllm-$release" "vllm==$release"
    (cd tests/python && PYTHONPATH=$cache_dir/vllm-$release "$test_python" -m pytest "${tests[@]}" "$@")
  done
}
