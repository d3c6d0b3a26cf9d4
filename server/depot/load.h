#pragma once

#include <deque>

#include "server/cache/leased_chunks.h"
#include "server/depot/operation.h"

namespace kvdepot::depot {

// How many layers a load by layer copies in each pass over its chunks. `bytes` is the whole load's.
uint32_t LayersInPass(uint32_t layers, size_t chunks, uint64_t bytes);

// Copies cached objects into a worker's pages, in passes over the chunks: one pass with all layers,
// or one for every few layers. It takes the objects from its lease. Any others are looked up a few
// at a time, while earlier ones are being copied.
class Load final : public Operation {
 public:
  Load(std::shared_ptr<Attachment> attachment, Transfer transfer, bool by_layer,
       cache::Cache& cache, Counters& counters, LoadCallback done);

  // Keeps a lease's objects until the load ends, however long it stalls and whatever the lease
  // does. `on_admitted`, if given, is called unless the request turns out to be bad.
  void Hold(cache::LeaseTable::Share share, std::function<void()> on_admitted,
            cache::LeaseTable::OnLoaded on_end) {
    share_ = std::move(share);
    on_admitted_ = std::move(on_admitted);
    on_end_ = std::move(on_end);
  }

  void Abort(const absl::Status& status) override;

  uint64_t remaining_bytes() const override { return remaining_bytes_; }
  bool HasMore() const override { return first_layer_ < layers_; }
  transfer::Piece NextPiece(uint64_t max_cost) override;
  void PieceEnded(const transfer::Piece& piece, const absl::Status& status) override;
  void Finish() override;

 private:
  // Where one chunk of one group comes from.
  struct Source {
    const cache::Object* object = nullptr;  // Null if it is not needed, or missing.
    cache::GpuCache::Copy gpu_copy;
  };
  struct Flight {
    ChunkRange chunks;
    uint64_t bytes = 0;
    uint32_t finished_layers = 0;  // Once it has ended; 0 unless it ends a pass before the last.
    std::vector<Source> promotions;
  };

  void OnAdmitted() override;
  std::span<Source> SourcesOf(uint32_t chunk);
  void FindMore();
  // For some chunks of one group. Null where an object is not needed, or missing.
  std::vector<const cache::Object*> Find(size_t group, ChunkRange chunks);
  void Miss(uint32_t chunk);
  // Returns false if the chunk has to wait for another piece.
  bool Add(uint32_t chunk, uint64_t max_cost, transfer::Piece& piece, Flight& flight);
  // The one place where a load chooses where an object comes from, and whether the GPU cache gets a
  // copy on the way. Returns the route, and the object's place in the GPU cache if it has one.
  std::pair<transfer::Route, std::byte*> ChooseRoute(const Source& source, Flight& flight);
  // In this pass.
  transfer::Form FormOf(size_t group, const cache::Object& object, transfer::Route route) const;

  // Whether a failure of one chunk leaves the others of use to the engine.
  bool FailsByChunk() const;
  ChunkRange ChunksInFlight() const;
  // Starts no more pieces.
  void Stop(const absl::Status& cause);

  const LoadCallback done_;
  const bool by_layer_;
  cache::Cache& cache_;
  cache::LeaseTable::Share share_;
  std::function<void()> on_admitted_;
  cache::LeaseTable::OnLoaded on_end_;
  std::vector<cache::LeasedChunks> leased_;  // For each group.
  std::vector<cache::Pins> pins_;            // Of the objects that the lease does not have.
  std::vector<Source> sources_;              // For each chunk so far, and each group.

  // Layers are numbered as in the layout.
  uint32_t layers_ = 0;
  uint32_t layers_in_pass_ = 0;
  uint32_t first_layer_ = 0;
  uint32_t next_chunk_ = 0;
  uint64_t remaining_bytes_ = 0;

  std::deque<Flight> flights_;
  std::vector<bool> missing_;
  std::vector<bool> copied_;
  LoadResult result_;
};

}  // namespace kvdepot::depot
