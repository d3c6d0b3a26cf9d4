# Installs what is missing, on Debian 12 or Ubuntu 24.04. Sourced by ./run.

build_packages=(
  ca-certificates ccache cmake curl g++ ninja-build openssl pkg-config
  libabsl-dev libcli11-dev libfmt-dev libgmock-dev libgrpc++-dev libgtest-dev libnuma-dev
  libprotobuf-dev libspdlog-dev libssl-dev libyaml-cpp-dev nlohmann-json3-dev
  libcpp-httplib-dev prometheus-cpp-dev
  libhiredis-dev liburing-dev libxxhash-dev
  grpc-proto protobuf-compiler protobuf-compiler-grpc
)
lint_packages=(clang-format-16 clang-tidy-16 git shellcheck)
sanitizer_packages=(clang-16 libclang-rt-16-dev lld-16 llvm-16)

cache_dir=${XDG_CACHE_HOME:-$HOME/.cache}/kvdepot

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "run: there is no apt-get, so install the equivalents of these yourself: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "run: installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_build_tools() { install_packages "${build_packages[@]}"; }

install_sanitizer_tools() { install_packages "${build_packages[@]}" "${sanitizer_packages[@]}"; }

# redis-tools has the server too, and unlike redis-server starts no service.
install_tier_tools() { install_packages fio redis-tools; }

install_lint_tools() {
  install_packages "${lint_packages[@]}"
  install_python_tools lint ruff==0.14.10 mypy==1.19.1
}

# What checks the files in deploy/. Puts it on the path.
install_deploy_tools() {
  install_packages iproute2 systemd
  install_python_tools deploy kubernetes-validate==1.37.0 pytest==9.2.0
  if [[ ! -x $cache_dir/prometheus/usr/bin/promtool ]] && command -v apt-get >/dev/null; then
    # Only unpacked: to install it would start a service.
    mkdir -p "$cache_dir/prometheus"
    (cd "$cache_dir/prometheus" && apt-get download -qq -o APT::Sandbox::User=root prometheus && dpkg -x ./*.deb . && rm ./*.deb)
  fi
  # Debian has no helm. Without it or micromamba, the chart's tests are skipped.
  if [[ ! -x $cache_dir/helm/bin/helm ]] && ! command -v helm >/dev/null && command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$cache_dir/helm" -c conda-forge kubernetes-helm >/dev/null
  fi
  PATH=$cache_dir/deploy/bin:$cache_dir/prometheus/usr/bin:$cache_dir/helm/bin:$PATH
}

# install_python_tools NAME REQUIREMENT...: into the virtual environment $cache_dir/NAME.
install_python_tools() {
  local venv=$cache_dir/$1
  shift
  [[ $(cat "$venv/installed" 2>/dev/null) == "$*" ]] && return
  install_packages python3-venv
  echo "run: installing $* into $venv" >&2
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
  echo "$*" >"$venv/installed"
}

# A machine with a GPU but no CUDA Toolkit gets the compiler from NVIDIA's wheels, as does any
# machine with KVDEPOT_CUDA=ON. Those need driver 580 or later to run.
find_cuda_toolkit() {
  [[ $1 == OFF ]] && return
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] && return
  [[ $1 == ON ]] || nvidia-smi -L >/dev/null 2>&1 || return 0
  install_python_tools cuda 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2'
  local root
  root=$(echo "$cache_dir"/cuda/lib/python*/site-packages/nvidia/cu13)
  ln -sfn lib "$root/lib64"
  ln -sf libcudart.so.13 "$root/lib/libcudart.so"
  export CUDAToolkit_ROOT=$root
}
