// Checks the addresses of a load or store, and lowers block ids and slots to one form.

#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "server/layout/grouping.h"

namespace kvdepot::layout {

// Where one engine group keeps a run of chunks. A negative value means "none".
struct Addresses {
  enum class Form { kBlocks, kSlots };

  Form form = Form::kBlocks;
  std::vector<int64_t> values;  // One for each block, or for each token.
};

// The rows to copy for one transfer group.
struct CopyPlan {
  const Geometry* geometry = nullptr;  // By page wherever the addresses allow.
  std::vector<int64_t> slots;          // For each chunk, the slot of each row; -1 skips it.

  std::span<const int64_t> SlotsOf(size_t chunk) const {
    return std::span(slots).subspan(chunk * geometry->rows_per_object, geometry->rows_per_object);
  }
  // Whether anything of the chunk is to be copied.
  bool Copies(size_t chunk) const;
};

// Both return a plan for each of the grouping's groups, which they point into. They require
// at least one chunk, and addresses for each engine group.

// Skips what a group does not need in order to resume after the last chunk.
absl::StatusOr<std::vector<CopyPlan>> PlanLoad(const Grouping& grouping,
                                               std::span<const Addresses> addresses, size_t chunks);

// Skips the whole of any chunk that has a gap or a null block.
absl::StatusOr<std::vector<CopyPlan>> PlanStore(const Grouping& grouping,
                                                std::span<const Addresses> addresses,
                                                size_t chunks);

}  // namespace kvdepot::layout
