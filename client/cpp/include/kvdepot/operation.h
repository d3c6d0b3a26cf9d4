#pragma once

#include <absl/status/status.h>

#include <chrono>
#include <memory>
#include <vector>

#include "kvdepot/key.h"

struct CUstream_st;

namespace kvdepot {

namespace client {
class OperationState;
}

// How a load or store ended.
struct Outcome {
  absl::Status status;
  uint64_t bytes = 0;

  // For a load that failed: the chunks to recompute. All others hold the exact bytes.
  std::vector<uint32_t> unfilled_chunks;

  // For a store: what became of its objects, one for each chunk and transfer group.
  uint32_t stored_objects = 0;
  uint32_t present_objects = 0;  // Already cached.
  uint32_t skipped_objects = 0;  // A null block or a gap, or declined by a full pool.
  uint32_t shed_objects = 0;     // Dropped under overload.
};

// A load or store under way. Once it has ended, however it ended, its blocks are the worker's
// again. Dropping it does not cancel it, and it may outlive its client. Thread-safe.
//
// It ends soon after its timeout at the latest, with one exception: if the daemon freezes while it
// is writing some chunks of a load, the load ends only when the daemon goes on or exits.
class Operation {
 public:
  bool done() const { return WaitFor({}); }
  // Returns whether it has ended. On a GPU, both waits spin for their first 25 ms.
  bool WaitFor(std::chrono::nanoseconds time) const;
  Outcome Wait() const;

  // Waits until a load has written this layer of Layout::layers and all before it, and returns
  // false if it has failed instead. Unless the load is `by_layer`, all layers come at its end.
  bool WaitForLayer(uint32_t layer) const;
  // Waits as that does, and returns false if the time ran out. It is for waiting in slices.
  bool LayerWaitEndsWithin(uint32_t layer, std::chrono::nanoseconds time) const;
  // Makes a CUDA stream wait for the same, and returns at once. A load that fails, also by the
  // daemon's death or by its timeout, lets the stream go on; so check the outcome before using
  // what the stream computed.
  absl::Status EnqueueWaitForLayer(uint32_t layer, CUstream_st* stream) const;

  // Stops it without waiting for the daemon. Returns the chunks that the daemon may still write;
  // they are free when the operation ends, and all others are free now. For a store, none.
  ChunkRange Cancel() const;

  // Whether the daemon has taken its own copy of the slot buffers, or no longer needs them.
  bool slot_buffers_free() const;

 private:
  friend class Client;

  explicit Operation(std::shared_ptr<client::OperationState> state) : state_(std::move(state)) {}

  // After a fork, one that has failed stands in for the parent's.
  std::shared_ptr<client::OperationState> state() const;

  std::shared_ptr<client::OperationState> state_;
};

}  // namespace kvdepot
