# Builds the wheel, and tests it as a user would have it installed. Sourced by ./run.

wheel_tools=(
  auditwheel==6.8.2 nanobind==3.1.0 patchelf==0.19.3.0 scikit-build-core==1.2.1 uv==0.13.15 wheel==0.48.0
)
test_requirements=(
  grpcio==1.86.1 matplotlib==3.11.2 nanobind-backend==1.0.0 protobuf==7.37.1 pytest==9.2.0 pytest-timeout==2.4.0
  transformers==5.25.1 types-psutil==7.2.2.20261217 vllm==0.36.0
)
releases=(a9b5812)
older_vllm_releases=(0.33.0 0.34.0 0.35.0)
helper_requirements=(
  boto3==1.45.9 grpcio==1.86.1 mooncake-transfer-engine-non-cuda==0.3.13.post1 protobuf==7.37.1
)
# With those of its dependencies that it needs on a CPU, and that vLLM's do not cover.
sglang_packages=(sglang==1.0.1 gguf==0.19.0 meteorjson==3.13.0 soundfile==0.13.1 transformers==5.19.0)
fleet_packages=(ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1 nixl==1.5.2 nixl-cu13==1.5.2)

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
    --wheel-dir build-wheel/plain --config-settings build-dir=build-wheel \
    --config-settings cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
    --config-settings cmake.define.KVDEPOT_CUDA="${KVDEPOT_CUDA:-AUTO}" \
    --config-settings cmake.define.KVDEPOT_WERROR="${CI:-OFF}"
  PATH=$wheel_bin:$PATH auditwheel repair --wheel-dir build-wheel/dist build-wheel/plain/*.whl \
    2>build-wheel/auditwheel.log || { cat build-wheel/auditwheel.log >&2 && return 1; }
  "$wheel_bin/wheel" unpack build-wheel/dist/*.whl --dest build-wheel/plain >/dev/null
  rename_symbols build-wheel/plain/kvdepot-*/ build-wheel/plain/names
  # auditwheel's own launchers do not find the programs after `pip install --user`.
  tee build-wheel/plain/kvdepot-*/*.data/scripts/* <scripts/launcher.py >/dev/null
  "$wheel_bin/wheel" pack build-wheel/plain/kvdepot-*/ --dest-dir build-wheel/dist >/dev/null
}

defined_symbols() { nm --dynamic --defined-only --without-symbol-versions --just-symbols "$@" | sort -u; }

# rename_symbols UNPACKED_WHEEL SCRATCH_FILE
# Another package may put its own gRPC among the process's global symbols, as NIXL does. Our calls
# would then go there, and crash. So the symbols of our libraries get private names too.
rename_symbols() {
  local system=("$(c++ -print-file-name=libc.so.6)" "$(c++ -print-file-name=libstdc++.so.6)")
  comm -23 <(defined_symbols "$1"/kvdepot.libs/*) <(defined_symbols "${system[@]}") |
    sed 's/.*/& &.kvdepot/' >"$2"
  "$wheel_bin/patchelf" --rename-dynamic-symbols "$2" "$1"/kvdepot{.libs/*,.scripts/*,/*.so}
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

# Puts the wheel's tier helpers, a Mooncake master and an S3 server on the path.
install_helpers() {
  local venv=$PWD/build-wheel/helpers uv=("$wheel_bin/uv" --quiet)
  install_packages libcurl4 libibverbs1
  "${uv[@]}" venv --allow-existing --python "$wheel_bin/python" "$venv"
  "${uv[@]}" pip install --python "$venv" --compile-bytecode --reinstall-package kvdepot \
    "${helper_requirements[@]}" build-wheel/dist/*.whl
  rm "$venv"/bin/kvdepot{,d}  # The tests run those in build/.
  # The command of that name is a script, which would not pass signals on.
  ln -sf "$venv"/lib/python*/site-packages/mooncake/mooncake_master "$venv/bin/"
  chmod +x "$venv/bin/mooncake_master"
  # 4.18 holds all writes up for its first 15 s.
  install_from_conda weed seaweedfs=4.09
  PATH=$PATH:$venv/bin:$cache_dir/weed/bin
}

test_wheel() {
  install_wheel
  (cd tests/python && "$test_python" -m pytest "$@")
}

# Another engine or release goes in front of vLLM's newest on the path, and uses that one's
# dependencies. Takes a name, the packages in one word, and pytest's arguments.
test_beside() {
  local folder=$cache_dir/$1 packages
  read -ra packages <<<"$2"
  echo "run: testing with ${packages[0]}" >&2
  "$wheel_bin/uv" --quiet pip install --python "$test_python" --no-deps --target "$folder" "${packages[@]}"
  (cd tests/python && PYTHONPATH=$folder "$test_python" -m pytest "${@:3}")
}

test_engines() {
  local tests=("$PWD"/tests/python/test_vllm_*.py) release
  # Servers start twice as fast from bytecode, and SGLang builds its page hash with ninja.
  export PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$cache_dir/bytecode PATH=$PATH:$cache_dir/test/bin
  install_packages iproute2
  make_wheel
  test_wheel "${tests[@]}" -m '' "$@"
  for release in "${older_vllm_releases[@]}"; do
    test_beside "vllm-$release" "vllm==$release" "${tests[@]}" "$@"
  done
  test_beside fleet "${fleet_packages[*]}" "$PWD/tests/python/test_fleet.py" -m '' "$@"
  test_beside "${sglang_packages[0]/==/-}" "${sglang_packages[*]}" "$PWD"/tests/python/test_sglang_*.py "$@"
  test_upgrade
}

# Each release is built once, from this repository's history, by its own ./run.
test_upgrade() {
  local release folder
  install_tier_tools
  for release in "${releases[@]}"; do
    folder=$cache_dir/release-$release
    if [[ ! -d $folder/installed ]]; then
      mkdir -p "$folder/source"
      git archive "$release" | tar -xC "$folder/source"
      KVDEPOT_CUDA=OFF "$folder/source/run" wheel
      "$wheel_bin/uv" --quiet pip install --python "$wheel_bin/python" --no-deps \
        --target "$folder/installed" "$folder"/source/build-wheel/dist/*.whl
    fi
    KVDEPOT_RELEASE=$folder/installed test_wheel test_upgrade.py -m ''
  done
}
