// Splits a layer by attention head, for engines that share KV however their ranks divide it.

#pragma once

#include <absl/status/statusor.h>

#include <vector>

#include "kvdepot/layout.h"

namespace kvdepot::layout {

// One layer for each head that this one holds, with no head axis, and `heads.first` set to that
// head's number. A layer without `heads` stays whole. Requires that ShapeOf accepts the layer.
absl::StatusOr<std::vector<Layer>> SplitByHead(const Layer& layer);

}  // namespace kvdepot::layout
