# Makes dist/, which runs wherever it is copied. Sourced by ./run.

# make_dist COMPONENT...: CMake's install components.
make_dist() {
  rm -rf dist
  local component
  for component; do
    cmake --install build --prefix dist --strip --component "$component" >/dev/null
  done
  mkdir -p dist/lib
  # The C and C++ runtimes are the target machine's own, since its GPU driver is linked with them.
  ldd dist/bin/* | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -Ev '/lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so' | xargs cp -L -t dist/lib
  cp -r LICENSE README.md docs dist/
  echo "dist/ is ready ($(du -sh dist | cut -f1))"
}
