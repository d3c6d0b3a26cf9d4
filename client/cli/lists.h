#pragma once

#include <string>

#include "kvdepot/v1/admin.pb.h"

namespace kvdepot::cli {

std::string TableOf(const v1::ListNamespacesResponse& list);

}  // namespace kvdepot::cli
