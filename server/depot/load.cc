#include "server/depot/load.h"

#include "common/status.h"

namespace kvdepot::depot {

Load::Load(std::shared_ptr<Attachment> attachment, Transfer transfer, cache::Cache& cache,
           Counters& counters, LoadCallback done)
    : Operation(transfer::Direction::kScatter, std::move(attachment), std::move(transfer),
                counters),
      done_(std::move(done)),
      cache_(cache),
      end_chunk_(static_cast<uint32_t>(keys().size())),
      missing_(end_chunk_),
      copied_(end_chunk_) {}

void Load::Abort(const absl::Status& status) {
  share_.reset();
  MarkFailed(status);
  done_(status);
}

transfer::Piece Load::NextPiece(uint64_t max_bytes) {
  Flight& flight = flights_.emplace_back(Flight{.chunks = TakeChunks(max_bytes)});
  absl::Status status = Interruption();
  if (status.ok()) status = Claim(ChunksInFlight());
  if (status.ok()) return Find(flight);
  Stop(status);
  flight.chunks.end = flight.chunks.first;
  return {};
}

ChunkRange Load::TakeChunks(uint64_t max_bytes) {
  const uint32_t first = next_chunk_;
  for (uint64_t bytes = 0; HasMore(); ++next_chunk_) {
    const bool has_some = bytes > 0;
    for (const layout::CopyPlan& plan : plans()) {
      if (plan.Copies(next_chunk_)) bytes += plan.geometry->object_bytes();
    }
    if (has_some && bytes > max_bytes) break;
  }
  return {first, next_chunk_};
}

transfer::Piece Load::Find(Flight& flight) {
  const auto [first, end] = flight.chunks;
  transfer::Piece piece(plans().size());
  for (size_t group = 0; group < piece.size(); ++group) {
    const layout::CopyPlan& plan = plans()[group];
    const cache::Pins& objects = flight.objects.emplace_back(
        cache_.Pin(attachment().spaces[group], std::span(keys()).subspan(first, end - first),
                   [&](size_t i) { return plan.Copies(first + i); }));
    for (uint32_t chunk = first; chunk < end; ++chunk) {
      if (const cache::Object* object = objects[chunk - first]) {
        piece[group].Add(plan, chunk, object->bytes());
      } else if (plan.Copies(chunk)) {
        Miss(chunk);
      }
    }
    flight.bytes += piece[group].bytes();
  }
  return piece;
}

void Load::Miss(uint32_t chunk) {
  missing_[chunk] = true;
  if (result_.failure.ok()) {
    result_.failure = absl::NotFoundError(
        fmt::format("chunk {} is not cached; load under a lease, and only up to its hit", chunk));
  }
  if (!FailsByChunk()) Stop(result_.failure);
}

void Load::PieceEnded(const absl::Status& status) {
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  Narrow(ChunksInFlight());
  if (!status.ok()) {
    Stop(status);
    return;
  }
  std::fill(copied_.begin() + flight.chunks.first, copied_.begin() + flight.chunks.end, true);
  result_.bytes += flight.bytes;
}

void Load::Finish() {
  share_.reset();
  CountBytes(result_.bytes);
  if (result_.failure.ok()) {
    MarkSucceeded({.bytes = result_.bytes});
  } else {
    MarkFailed(result_.failure);
    for (uint32_t chunk = 0; chunk < keys().size(); ++chunk) {
      if (missing_[chunk] || !copied_[chunk] || !FailsByChunk()) {
        result_.unfilled_chunks.push_back(chunk);
      }
    }
  }
  done_(std::move(result_));
}

bool Load::FailsByChunk() const {
  return attachment().spaces.size() == 1 && !attachment().spaces.front().reach;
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
