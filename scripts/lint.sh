# Formatting, linters, the type checker, and the direction of dependencies. Sourced by ./run.

sources() { git ls-files --cached --others --exclude-standard -- "$@"; }

# may_include FOLDER ALLOWED: the folder includes only its own headers, common/, and those that
# match the pattern ALLOWED.
may_include() {
  ! git grep --untracked -nE '^#include "' -- "$1" |
    grep -vE "#include \"($1|common|kvdepot/(key|layout)\.h|$2)" |
    sed "s|\$|  <- $1 may not depend on this; see docs/architecture.md|" | grep .
}

check_dependencies() {
  local kernels='kernels|kvdepot/(element|kernels)\.h' wire='proto|kvdepot/v1|grpc/'
  local client='kvdepot/(client|keys|operation|shared_memory)\.h'
  may_include common common
  may_include kernels "$kernels"
  may_include server/layout "$kernels"
  may_include server/memory common
  may_include server/cache server/memory
  may_include server/tiers "$wire|server/memory"
  may_include server/replay server/cache
  may_include server/transfer "$kernels|server/(layout|memory)"
  may_include server/depot 'server/(cache|layout|memory|replay|tiers|transfer)'
  may_include server/config 'server/(depot/options|tiers)'
  may_include server/doctor 'server/(config|memory|tiers|transfer)'
  may_include server/service "$wire|server/(cache/sweep|config|depot|doctor)"
  may_include server/main.cc 'server/(config|service)'
  may_include client/cpp "$wire|$client"
  may_include client/harness "$wire|$client|client/cpp"
  may_include client/cli "$wire|$client|client/(cpp|harness)|server/replay/command"
  may_include client/python "$client|kvdepot/kernels\.h"
}

lint() {
  local tools=${cache_dir:?}/lint/bin
  if [[ ${1:-} == --fix ]]; then
    sources '*.h' '*.cc' '*.cu' '*.cuh' '*.proto' | xargs clang-format-19 -i
    "$tools/ruff" format --no-cache
  fi
  sources '*.h' '*.cc' '*.cu' '*.cuh' '*.proto' | xargs clang-format-19 --dry-run --Werror
  check_dependencies
  shellcheck --shell=bash --external-sources run .ci/run scripts/*.sh
  if command -v actionlint >/dev/null; then actionlint; else echo "lint: skipped actionlint; install it, or micromamba"; fi
  "$tools/ruff" format --no-cache --check --quiet
  "$tools/ruff" check --no-cache --quiet
  sources '*.py' ':!tests' |
    xargs "$tools/mypy" --cache-dir "$cache_dir/mypy" --python-executable "${test_python:?}"
  sources '*.cc' | xargs "$tools/python" scripts/tidy.py "$cache_dir/tidy"
  echo "lint: clean"
}
