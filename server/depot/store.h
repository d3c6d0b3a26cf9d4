#pragma once

#include <deque>

#include "server/cache/writer.h"
#include "server/depot/operation.h"

namespace kvdepot::depot {

// Copies a worker's pages into new objects. Room is reserved piece by piece, so a store that is
// waiting, for its ordering point or for its turn, holds none.
//
// An object that turns out not to compress is copied again, plain. One for which the GPU cache has
// room is copied only there, and is written back to the host pool once it has been published.
class Store final : public Operation {
 public:
  Store(std::shared_ptr<Attachment> attachment, StoreRequest request, transfer::Codec codec,
        cache::Cache& cache, Counters& counters, StoreCallback done);

  ~Store() override { counters().pending_stores.Remove(number_); }

  // Ends a store that was not accepted because of overload or a drain. That is no error.
  void Shed();

  void Abort(const absl::Status& status) override;

  uint64_t remaining_bytes() const override { return writer_->remaining_bytes(); }
  bool HasMore() const override { return failure_.ok() && (!writer_->done() || !retries_.empty()); }
  transfer::Piece NextPiece(uint64_t max_cost) override;
  void PieceEnded(const transfer::Piece& piece, const absl::Status& status) override;
  void Finish() override;

 private:
  struct Target {
    cache::Writer::Reservation room;
    cache::GpuCache::Copy gpu_copy;
    transfer::Piece::Index index{};
  };
  using Flight = std::deque<Target>;  // A piece points into it.

  void OnAdmitted() override;
  std::vector<cache::Writer::Reservation> Reserve(uint64_t max_bytes);
  void Publish(const transfer::Piece& piece, Flight& flight);

  const StoreCallback done_;
  const transfer::Codec codec_;
  cache::Cache& cache_;
  const uint64_t number_ = counters().pending_stores.Add();
  // Made at once, so that a purge also stops a store that is still waiting.
  std::optional<cache::Writer> writer_;
  bool encodes_ = false;
  std::deque<cache::Writer::Need> retries_;
  std::deque<Flight> flights_;
  absl::Status failure_;
};

}  // namespace kvdepot::depot
