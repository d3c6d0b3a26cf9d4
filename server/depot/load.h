#pragma once

#include <deque>

#include "server/cache/cache.h"
#include "server/depot/operation.h"

namespace kvdepot::depot {

// Copies cached objects into a worker's pages.
class Load final : public Operation {
 public:
  Load(std::shared_ptr<Attachment> attachment, Transfer transfer, Counters& counters,
       LoadCallback done);

  // Pins the objects until the load ends, however long it stalls and whatever its lease does.
  void Pin(cache::Cache& cache);

  void Abort(const absl::Status& status) override;

  bool HasMore() const override { return next_chunk_ < end_chunk_; }
  transfer::Piece NextPiece(uint64_t max_bytes) override;
  void PieceEnded(const absl::Status& status) override;
  void Finish() override;

 private:
  struct Flight {
    ChunkRange chunks;
    uint64_t bytes = 0;
  };

  void Begin() override;
  // Whether a failure of one chunk leaves the others of use to the engine.
  bool FailsByChunk() const;
  bool Lacks(uint32_t chunk) const;
  ChunkRange ChunksInFlight() const;
  // Starts no more pieces.
  void Stop(const absl::Status& cause);

  const LoadCallback done_;
  std::vector<cache::Pins> objects_;  // For each group and chunk.

  uint32_t next_chunk_ = 0;
  uint32_t end_chunk_ = 0;
  std::deque<Flight> flights_;
  std::vector<bool> filled_;
  LoadResult result_;
};

}  // namespace kvdepot::depot
