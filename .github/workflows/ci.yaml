name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        debian: [12, 13]
        command: [test, lint]
    runs-on: ubuntu-24.04
    # Some tests make namespaces, and the disk tier uses io_uring.
    container:
      image: debian:${{ matrix.debian }}
      options: --privileged --init --shm-size 4g
    env:
      KVDEPOT_CUDA: ${{ matrix.debian == 12 && 'ON' || 'OFF' }}
    steps:
      - run: apt-get update && apt-get install -y bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      # For helm, actionlint and an S3 server, which Debian does not have.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: ./run ${{ matrix.command }}

  package:
    strategy:
      fail-fast: false
      matrix:
        cuda: [12.8.1, 13.0.2]
    runs-on: ubuntu-24.04
    env:
      CUDA: CUDA_VERSION=${{ matrix.cuda }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f deploy/Dockerfile --build-arg "$CUDA" -t kvdepot .
      - run: docker run --rm --entrypoint kvdepot kvdepot demo --tokens 256
      - run: docker build -f deploy/Dockerfile.vllm --build-arg "$CUDA" --target wheel --output wheels .
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-cuda-${{ matrix.cuda }}
          path: wheels/*.whl

  images:
    strategy:
      fail-fast: false
      matrix:
        image: [helpers, vllm]
    runs-on: ubuntu-24.04
    steps:
      # vLLM's image is larger than the room that a runner has left.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - uses: actions/checkout@v4
      - run: docker build -f deploy/Dockerfile.${{ matrix.image }} .
