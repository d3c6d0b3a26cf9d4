#pragma once

#include <deque>
#include <vector>

#include "server/cache/cache.h"
#include "server/transfer/job.h"

namespace kvdepot::depot {

// Copies objects that were stored into a GPU cache on to the host pool. Their store has ended, so
// nothing can interrupt it.
class WriteBack final : public transfer::Job {
 public:
  // One copy for each of `objects`. Those that are null are left out.
  WriteBack(uint64_t owner, cache::Pins objects, std::vector<cache::GpuCache::Copy> copies)
      : owner_(owner), objects_(std::move(objects)), copies_(std::move(copies)) {}

  Kind kind() const override { return Kind::kWriteBack; }
  uint64_t owner() const override { return owner_; }
  uint64_t remaining_bytes() const override { return 0; }  // Write-backs run in order.
  bool HasMore() const override { return started_ < objects_.size(); }
  transfer::Piece NextPiece(uint64_t max_cost) override;
  void PieceEnded(const transfer::Piece& piece, const absl::Status& status) override;
  void Finish() override {}

 private:
  const uint64_t owner_;
  const cache::Pins objects_;
  std::vector<cache::GpuCache::Copy> copies_;
  size_t started_ = 0;
  size_t ended_ = 0;
  std::deque<size_t> flight_ends_;
};

}  // namespace kvdepot::depot
