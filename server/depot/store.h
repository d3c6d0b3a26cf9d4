#pragma once

#include <deque>

#include "server/cache/writer.h"
#include "server/depot/operation.h"

namespace kvdepot::depot {

// Copies a worker's pages into new objects. Room is reserved piece by piece, so a store that is
// waiting, for its ordering point or for its turn, holds none.
class Store final : public Operation {
 public:
  Store(std::shared_ptr<Attachment> attachment, StoreRequest request, cache::Cache& cache,
        Counters& counters, StoreCallback done);

  ~Store() override { counters().pending_stores.Remove(number_); }

  // Ends a store that was not accepted because of overload or a drain. That is no error.
  void Shed();

  void Abort(const absl::Status& status) override;

  bool HasMore() const override { return failure_.ok() && !writer_->done(); }
  transfer::Piece NextPiece(uint64_t max_bytes) override;
  void PieceEnded(const absl::Status& status) override;
  void Finish() override;

 private:
  const StoreCallback done_;
  const uint64_t number_ = counters().pending_stores.Add();
  // Made at once, so that a purge also stops a store that is still waiting.
  std::optional<cache::Writer> writer_;
  std::deque<std::vector<cache::Writer::Reservation>> flights_;
  absl::Status failure_;
};

}  // namespace kvdepot::depot
