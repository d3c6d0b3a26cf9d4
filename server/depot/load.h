#pragma once

#include <deque>

#include "server/cache/cache.h"
#include "server/depot/operation.h"

namespace kvdepot::depot {

// Copies cached objects into a worker's pages. Objects are found and pinned piece by piece, while
// earlier pieces are being copied.
class Load final : public Operation {
 public:
  Load(std::shared_ptr<Attachment> attachment, Transfer transfer, cache::Cache& cache,
       Counters& counters, LoadCallback done);

  // Keeps a lease's objects until the load ends, however long it stalls and whatever the lease
  // does.
  void Hold(cache::LeaseTable::Share share) { share_ = std::move(share); }

  void Abort(const absl::Status& status) override;

  bool HasMore() const override { return next_chunk_ < end_chunk_; }
  transfer::Piece NextPiece(uint64_t max_bytes) override;
  void PieceEnded(const absl::Status& status) override;
  void Finish() override;

 private:
  struct Flight {
    ChunkRange chunks;
    std::vector<cache::Pins> objects;  // For each group and chunk.
    uint64_t bytes = 0;
  };

  ChunkRange TakeChunks(uint64_t max_bytes);
  transfer::Piece Find(Flight& flight);
  void Miss(uint32_t chunk);
  // Whether a failure of one chunk leaves the others of use to the engine.
  bool FailsByChunk() const;
  ChunkRange ChunksInFlight() const;
  // Starts no more pieces.
  void Stop(const absl::Status& cause);

  const LoadCallback done_;
  cache::Cache& cache_;
  cache::LeaseTable::Share share_;

  uint32_t next_chunk_ = 0;
  uint32_t end_chunk_;
  std::deque<Flight> flights_;
  std::vector<bool> missing_;
  std::vector<bool> copied_;
  LoadResult result_;
};

}  // namespace kvdepot::depot
