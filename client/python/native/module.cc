#include "client/python/native/module.h"

#include <absl/synchronization/mutex.h>

namespace kvdepot::python {

nb::object ErrorOf(const absl::Status& status) {
  if (status.ok()) return nb::none();
  return nb::module_::import_("kvdepot._error")
      .attr("Error")(absl::StatusCodeToString(status.code()).c_str(),
                     nb::str(status.message().data(), status.message().size()));
}

void RaiseIfError(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error = ErrorOf(status);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace kvdepot::python

NB_MODULE(_native, module) {
  // Debian's Abseil would otherwise record a stack trace for every nested lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // A tensor that lives until Python exits keeps its shared memory, and that is no fault.
  nanobind::set_leak_warnings(false);
  kvdepot::python::BindClient(module);
  kvdepot::python::BindKernels(module);
  kvdepot::python::BindKeys(module);
}
