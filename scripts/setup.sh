# Installs what is missing, on Debian 12 or 13. Sourced by ./run.

build_packages=(
  ca-certificates ccache cmake curl g++ ninja-build openssl pkg-config
  libabsl-dev libcli11-dev libfmt-dev libgmock-dev libgrpc++-dev libgtest-dev libnuma-dev
  libprotobuf-dev libspdlog-dev libssl-dev libyaml-cpp-dev nlohmann-json3-dev
  libcpp-httplib-dev prometheus-cpp-dev
  libhiredis-dev liburing-dev libxxhash-dev
  protobuf-compiler protobuf-compiler-grpc
)
lint_packages=(clang-format-19 clang-tidy-19 git shellcheck)
sanitizer_packages=(clang-19 libclang-rt-19-dev lld-19 llvm-19)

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
install_tier_tools() { install_packages fio redis-tools xz-utils; }

install_lint_tools() {
  install_packages "${lint_packages[@]}"
  install_python_tools lint ruff==0.14.10 mypy==1.19.1
  install_from_conda actionlint actionlint
  PATH=$PATH:$cache_dir/actionlint/bin
}

# What checks the files in deploy/. Puts it on the path.
install_deploy_tools() {
  install_packages iproute2 systemd
  install_python_tools deploy kubernetes-validate==1.37.0 pytest==9.2.0
  if [[ ! -x $cache_dir/prometheus/usr/bin/promtool ]] && command -v apt-get >/dev/null; then
    # Only unpacked: to install it would start a service. Debian 13 has promtool in a package of its own.
    mkdir -p "$cache_dir/prometheus"
    (cd "$cache_dir/prometheus" &&
      apt-get download -qq -o APT::Sandbox::User=root '?exact-name(prometheus)|?exact-name(promtool)' &&
      find . -maxdepth 1 -name '*.deb' -exec dpkg -x {} . \; -delete)
  fi
  install_from_conda helm kubernetes-helm
  PATH=$cache_dir/deploy/bin:$cache_dir/prometheus/usr/bin:$cache_dir/helm/bin:$PATH
}

# install_from_conda PROGRAM PACKAGE: into $cache_dir/PROGRAM, for what Debian does not have. Without
# the program or micromamba, the checks that need it say that they are skipped.
install_from_conda() {
  if [[ ! -x $cache_dir/$1/bin/$1 ]] && ! command -v "$1" >/dev/null && command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$cache_dir/$1" -c conda-forge "$2" >/dev/null
  fi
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

ask_gpu() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null | grep -E '^[0-9]' || true; }

# Sets CUDAToolkit_ROOT if the machine's own toolkit will not do. Then a machine with a GPU, or any
# with KVDEPOT_CUDA=ON, gets CUDA 13's compiler from NVIDIA's wheels.
find_cuda_toolkit() {
  [[ $1 == OFF ]] && return
  local release driver
  release=$(PATH=${CUDAToolkit_ROOT:+$CUDAToolkit_ROOT/bin:}$PATH:/usr/local/cuda/bin nvcc --version 2>/dev/null |
    sed -nE 's/.*release ([0-9]+)\.([0-9]).*/\1\2/p') || true
  driver=$(ask_gpu driver_version | sed -n '1s/\..*//p')
  if ((${release:-0} < 128)); then
    [[ $1 == ON || $driver ]] || return 0
    release=130
    install_python_tools cuda 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2'
    CUDAToolkit_ROOT=$(echo "$cache_dir"/cuda/lib/python*/site-packages/nvidia/cu13)
    ln -sfn lib "$CUDAToolkit_ROOT/lib64"
    ln -sf libcudart.so.13 "$CUDAToolkit_ROOT/lib/libcudart.so"
    export CUDAToolkit_ROOT
  fi
  local least=$((release < 130 ? 570 : 580))
  if [[ $1 != ON && $driver ]] && ((driver < least)); then
    echo "run: a build with CUDA $((release / 10)) needs NVIDIA's driver $least, but this machine has $driver." \
      "Upgrade that, or see docs/installing.md for CUDA 12.8, which needs 570." \
      "KVDEPOT_CUDA=ON builds for another machine, and OFF for host memory only." >&2
    return 1
  fi
}
