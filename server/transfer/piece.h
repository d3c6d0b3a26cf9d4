// The unit of copying: a few whole chunks of one load or store.

#pragma once

#include <span>
#include <vector>

#include "kernels/paged_copy.h"
#include "server/layout/copy_plan.h"
#include "server/memory/allocator.h"

namespace kvdepot::transfer {

// A load scatters objects into the worker's pages, and a store gathers them.
using kernels::Direction;

// The objects of one transfer group.
struct Part {
  const layout::Geometry* geometry = nullptr;
  std::vector<const memory::Allocation*> objects;
  std::vector<int64_t> slots;  // For each object, the slot of each row.

  void Add(const layout::CopyPlan& plan, size_t chunk, const memory::Allocation& object) {
    const std::span<const int64_t> own = plan.SlotsOf(chunk);
    geometry = plan.geometry;
    objects.push_back(&object);
    slots.insert(slots.end(), own.begin(), own.end());
  }
  uint64_t bytes() const { return objects.empty() ? 0 : objects.size() * geometry->object_bytes(); }
};

// One part for each transfer group; some may be empty.
using Piece = std::vector<Part>;

// Calls visit(worker_address, host_extent) for each run of a part that is contiguous on both sides.
template <typename Visitor>
void ForEachSpan(const Part& part, Visitor visit) {
  for (size_t i = 0; i < part.objects.size(); ++i) {
    const layout::Geometry& geometry = *part.geometry;
    const kernels::Rows rows = geometry.RowsOf(&part.slots[i * geometry.rows_per_object], 1, 0);
    kernels::ForEachRun(geometry.strips, rows, [&](kernels::Run run) {
      part.objects[i]->ForEachExtent(run.packed_offset, run.bytes, [&](memory::Extent extent) {
        visit(run.paged, extent);
        run.paged += extent.size();
      });
    });
  }
}

}  // namespace kvdepot::transfer
