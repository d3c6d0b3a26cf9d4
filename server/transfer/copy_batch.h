#pragma once

#include <vector>

#include "common/cuda.h"
#include "server/transfer/piece.h"

namespace kvdepot::transfer {

// Copies between a GPU and the pinned host pool, gathered for one call of the copy engine.
class CopyBatch {
 public:
  // `one_allocation` promises that all the GPU addresses lie in one.
  CopyBatch(Direction direction, bool one_allocation)
      : direction_(direction), one_allocation_(one_allocation) {}

  // Joins the copy to the one before if it continues that on both sides.
  void Add(std::byte* gpu, memory::Extent host);

  size_t size() const { return bytes_.size(); }

  // Enqueues the copies, in no order among themselves, and empties the batch.
  absl::Status Submit(cudaStream_t stream);

 private:
  Direction direction_;
  bool one_allocation_;
  // Side by side, as CUDA takes them.
  std::vector<void*> gpu_;
  std::vector<void*> host_;
  std::vector<size_t> bytes_;
};

}  // namespace kvdepot::transfer
