// kvdepot._native: the C++ libraries as they are, with addresses as integers. The Python package
// turns tensors into these arguments, and _native.pyi has the signatures.

#pragma once

#include <absl/status/statusor.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "kvdepot/key.h"

struct CUstream_st;

namespace kvdepot::python {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void BindClient(nb::module_& module);
void BindKernels(nb::module_& module);
void BindKeys(nb::module_& module);

// A kvdepot.Error, or None for success. These three need the GIL.
nb::object ErrorOf(const absl::Status& status);
void RaiseIfError(const absl::Status& status);
std::vector<Key> KeysOf(const std::vector<nb::bytes>& keys);

// Returns what `work` does, and lets other Python threads run meanwhile.
template <typename Work>
auto WithoutGil(Work work) {
  const nb::gil_scoped_release release;
  return work();
}

template <typename T>
T* PointerTo(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// 0 is CUDA's default stream, so only None means "no stream".
inline std::optional<CUstream_st*> StreamOf(std::optional<uintptr_t> handle) {
  return handle ? std::optional(PointerTo<CUstream_st>(*handle)) : std::nullopt;
}

}  // namespace kvdepot::python
