// The unit of copying: some layers of a few chunks of one load or store.

#pragma once

#include <span>
#include <vector>

#include "kernels/coded_copy.h"
#include "server/layout/copy_plan.h"
#include "server/memory/allocator.h"

namespace kvdepot::transfer {

// A load scatters objects into the worker's pages, and a store gathers them.
using kernels::Direction;

enum class Route {
  kHostPool,   // Between the pages and the host pool.
  kGpuCache,   // Between the pages and the GPU cache.
  kPromotion,  // From the host pool into the GPU cache, and on into the pages.
  kWriteBack,  // From the GPU cache into the host pool.
};

// What the objects of one part have in common.
struct Form {
  static Form Paged(Route route, const layout::Geometry& geometry, bool coded, size_t first_layer,
                    size_t layers) {
    return {route, &geometry, coded, first_layer, layers, geometry.StoredLayerBytes(coded)};
  }
  static Form WriteBack(uint64_t stored_bytes) {
    return {.route = Route::kWriteBack, .layers = 1, .layer_bytes = stored_bytes};
  }

  // The time that one object takes, in bytes over the link.
  uint64_t cost() const { return layers * layer_bytes / (route == Route::kGpuCache ? 16 : 1) + 1; }
  bool operator==(const Form&) const = default;

  Route route = Route::kHostPool;
  const layout::Geometry* geometry = nullptr;  // Null for a write-back.
  bool coded = false;
  size_t first_layer = 0;
  size_t layers = 0;
  uint64_t layer_bytes = 0;  // As stored.
};

struct Part : Form {
  struct Object {
    const memory::Allocation* host = nullptr;
    std::byte* gpu_copy = nullptr;  // Unless the route is kHostPool.
    // Set by a coded store's copier if the object does not compress. It then holds nothing of use.
    uint8_t overflowed = 0;
  };

  std::vector<Object> objects;
  std::vector<int64_t> slots;  // For each object, the slot of each row.
};

struct Piece {
  struct Index {
    size_t part;
    size_t object;
  };

  Index Add(const Form& form, Part::Object object, std::span<const int64_t> slots = {}) {
    size_t number = 0;
    while (number < parts.size() && form != static_cast<const Form&>(parts[number])) ++number;
    Part& part = number < parts.size() ? parts[number] : parts.emplace_back(Part{form});
    part.objects.push_back(object);
    part.slots.insert(part.slots.end(), slots.begin(), slots.end());
    cost += form.cost();
    return {number, part.objects.size() - 1};
  }
  const Part::Object& operator[](Index index) const {
    return parts[index.part].objects[index.object];
  }

  std::vector<Part> parts;  // None is empty.
  uint64_t cost = 0;
  bool awaited = false;  // The worker's stream may be waiting for it.
};

// Calls visit(worker_address, host_extent) for each run of some layers of one of a part's objects
// that is contiguous on both sides. Requires that it is not coded.
template <typename Visitor>
void ForEachSpan(const Part& part, size_t object, size_t first_layer, size_t layers,
                 Visitor visit) {
  const layout::Geometry& geometry = *part.geometry;
  const kernels::Rows rows = geometry.RowsOf(&part.slots[object * geometry.rows_per_object], 1, 0);
  const memory::Allocation& host = *part.objects[object].host;
  kernels::ForEachRun(geometry.StripsOf(first_layer, layers), rows, [&](kernels::Run run) {
    host.ForEachExtent(run.packed_offset, run.bytes, [&](memory::Extent extent) {
      visit(run.paged, extent);
      run.paged += extent.size();
    });
  });
}

}  // namespace kvdepot::transfer
