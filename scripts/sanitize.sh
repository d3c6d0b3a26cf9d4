# The tests under sanitizers, and the fuzzers. Sourced by ./run.

# build_sanitized PRESET TARGET...
build_sanitized() {
  install_sanitizer_tools
  export CCACHE_BASEDIR=$PWD
  cmake --preset "$1" --log-level=WARNING >/dev/null
  cmake --build "build-$1" --parallel "$(nproc)" --target "${@:2}"
} >&2

# Takes options for every sanitizer.
set_sanitizer_options() {
  local common="external_symbolizer_path=/usr/bin/llvm-symbolizer-19:handle_abort=1:$*"
  export ASAN_OPTIONS=$common:detect_stack_use_after_return=1:check_initialization_order=1
  export UBSAN_OPTIONS=$common:print_stacktrace=1
  export TSAN_OPTIONS=$common
}

# test_sanitized PRESET [CTEST_OPTION...]
# A test may never look at how its daemon ended, so every process writes its reports to a file.
test_sanitized() {
  local preset=$1 reports status=0
  shift
  build_sanitized "$preset" all
  install_tier_tools
  make_wheel
  install_helpers
  # Some children run as other users, and some have a /tmp of their own.
  reports=$(mktemp -d "/var/tmp/kvdepot-$preset-XXXXXX")
  chmod 1733 "$reports"
  set_sanitizer_options "log_path=$reports/report:log_exe_name=1"
  ctest --test-dir "build-$preset" --output-on-failure --no-tests=error --parallel 2 \
    --label-exclude deploy "$@" || status=$?
  if ! rmdir "$reports" 2>/dev/null; then
    tail -v -n 100 "$reports"/*
    echo "run: a sanitizer has reported; the whole reports are in $reports"
    return 1
  fi >&2
  return "$status"
}

# fuzz [TARGET] [SECONDS]
# Each target's corpus stays in build-asan/fuzz/, and so does an input that fails.
fuzz() {
  local folder=build-asan/fuzz seconds=60 target='*' seeds
  while (($#)); do
    if [[ $1 =~ ^[1-9][0-9]*$ ]]; then seconds=$1; else target=$1; fi
    shift
  done
  build_sanitized asan kvdepot-fuzz kvdepot-fuzz-seeds
  set_sanitizer_options quarantine_size_mb=64
  build-asan/bin/kvdepot-fuzz-seeds "$folder/seeds"
  if ! compgen -G "$folder/seeds/$target" >/dev/null; then
    echo "run: there is no fuzz target $target; there are: $(cd "$folder/seeds" && echo *)" >&2
    return 2
  fi
  for seeds in "$folder"/seeds/$target; do
    target=${seeds##*/}
    echo "run: fuzzing $target for $seconds s" >&2
    mkdir -p "$folder/corpus/$target"
    # Entropy and a search for leaks after each input would take most of the time. Leaks are found
    # at the end.
    build-asan/bin/kvdepot-fuzz --target="$target" -max_total_time="$seconds" -max_len=4096 \
      -timeout=30 -entropic=0 -detect_leaks=0 -print_funcs=0 -print_final_stats=1 \
      -artifact_prefix="$folder/$target-" "$folder/corpus/$target" "$seeds"
  done
}
