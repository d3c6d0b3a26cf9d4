#include "server/depot/load.h"

#include "common/status.h"

namespace kvdepot::depot {

Load::Load(std::shared_ptr<Attachment> attachment, Transfer transfer, Counters& counters,
           LoadCallback done)
    : Operation(transfer::Direction::kScatter, std::move(attachment), std::move(transfer),
                counters),
      done_(std::move(done)) {}

void Load::Pin(cache::Cache& cache) {
  for (const cache::Space& space : attachment().spaces)
    objects_.push_back(cache.Pin(space, keys()));
}

void Load::Abort(const absl::Status& status) {
  objects_.clear();
  MarkFailed();
  done_(status);
}

void Load::Begin() {
  end_chunk_ = static_cast<uint32_t>(keys().size());
  filled_.resize(end_chunk_);
  for (uint32_t chunk = 0; chunk < end_chunk_; ++chunk) {
    if (!Lacks(chunk)) continue;
    result_.failure = absl::NotFoundError(
        fmt::format("chunk {} is not cached; load under a lease, and only up to its hit", chunk));
    if (!FailsByChunk()) Stop(result_.failure);
    return;
  }
}

bool Load::FailsByChunk() const {
  return attachment().spaces.size() == 1 && !attachment().spaces.front().reach;
}

bool Load::Lacks(uint32_t chunk) const {
  for (size_t group = 0; group < objects_.size(); ++group) {
    if (objects_[group][chunk] == nullptr && plans()[group].Copies(chunk)) return true;
  }
  return false;
}

transfer::Piece Load::NextPiece(uint64_t max_bytes) {
  uint64_t chunk_bytes = 0;
  for (const cache::Space& space : attachment().spaces) chunk_bytes += space.object_bytes;

  transfer::Piece piece(objects_.size());
  Flight& flight = flights_.emplace_back(Flight{.chunks = {.first = next_chunk_}});
  for (; HasMore() && (flight.bytes == 0 || flight.bytes + chunk_bytes <= max_bytes);
       ++next_chunk_) {
    for (size_t group = 0; group < objects_.size(); ++group) {
      const cache::Object* const object = objects_[group][next_chunk_];
      if (object == nullptr || !plans()[group].Copies(next_chunk_)) continue;
      piece[group].Add(plans()[group], next_chunk_, object->bytes());
      flight.bytes += attachment().spaces[group].object_bytes;
    }
  }
  flight.chunks.end = next_chunk_;

  absl::Status status = Interruption();
  if (status.ok()) status = Claim(ChunksInFlight());
  if (status.ok()) return piece;
  Stop(status);
  flight = {.chunks = {flight.chunks.first, flight.chunks.first}};
  return {};
}

void Load::PieceEnded(const absl::Status& status) {
  const Flight flight = flights_.front();
  flights_.pop_front();
  Narrow(ChunksInFlight());
  if (!status.ok()) {
    Stop(status);
    return;
  }
  for (uint32_t chunk = flight.chunks.first; chunk < flight.chunks.end; ++chunk) {
    filled_[chunk] = !Lacks(chunk);
  }
  result_.bytes += flight.bytes;
}

void Load::Finish() {
  for (uint32_t chunk = 0; chunk < filled_.size() && !result_.failure.ok(); ++chunk) {
    if (!filled_[chunk] || !FailsByChunk()) result_.unfilled_chunks.push_back(chunk);
  }
  objects_.clear();
  counters().loaded_bytes += result_.bytes;
  if (result_.failure.ok()) {
    MarkSucceeded({.bytes = result_.bytes});
  } else {
    MarkFailed();
  }
  done_(std::move(result_));
}

ChunkRange Load::ChunksInFlight() const {
  if (flights_.empty()) return {};
  return {flights_.front().chunks.first, flights_.back().chunks.end};
}

void Load::Stop(const absl::Status& cause) {
  result_.failure.Update(cause);
  end_chunk_ = 0;
}

}  // namespace kvdepot::depot
