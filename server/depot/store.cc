#include "server/depot/store.h"

namespace kvdepot::depot {

Store::Store(std::shared_ptr<Attachment> attachment, StoreRequest request, cache::Cache& cache,
             Counters& counters, StoreCallback done)
    : Operation(transfer::Direction::kGather, std::move(attachment), std::move(request.transfer),
                counters),
      done_(std::move(done)) {
  const transfer::Device* const device = this->attachment().memory.device;
  writer_.emplace(cache, this->attachment().spaces,
                  cache::Chain{keys(), request.position, request.parent, request.ends_request},
                  device != nullptr ? device->info().numa_node : memory::kAnyNode);
}

void Store::Shed() {
  writer_.reset();
  const auto objects = static_cast<uint32_t>(keys().size() * attachment().spaces.size());
  counters().shed_objects += objects;
  done_(cache::StoreTally{.shed = objects});
}

void Store::Abort(const absl::Status& status) {
  writer_.reset();
  MarkFailed(status);
  done_(status);
}

transfer::Piece Store::NextPiece(uint64_t max_bytes) {
  std::vector<cache::Writer::Reservation>& batch = flights_.emplace_back();
  failure_ = Interruption();
  if (!failure_.ok()) return {};

  // The last piece is small, since nothing is copied while it is being published.
  constexpr uint64_t kLastPieceBytes = 4 * kMiB;
  max_bytes = std::min(max_bytes,
                       std::max(writer_->remaining_bytes(), 2 * kLastPieceBytes) - kLastPieceBytes);
  batch = writer_->Reserve(
      max_bytes, [this](size_t group, uint32_t chunk) { return plans()[group].Copies(chunk); });
  transfer::Piece piece(plans().size());
  for (const cache::Writer::Reservation& room : batch) {
    piece[room.space].Add(plans()[room.space], room.chunk, room.bytes);
  }
  return piece;
}

void Store::PieceEnded(const absl::Status& status) {
  failure_.Update(status);
  // A worker that has given up may already have overwritten what was just read.
  failure_.Update(Interruption());
  if (failure_.ok()) writer_->Publish(std::move(flights_.front()));
  flights_.pop_front();
}

void Store::Finish() {
  const cache::StoreTally tally = writer_->tally();
  writer_.reset();
  CountBytes(tally.stored_bytes);
  counters().shed_objects += tally.shed;
  if (!failure_.ok()) {
    Abort(failure_);
    return;
  }
  MarkSucceeded({tally.stored_bytes, tally.stored, tally.present, tally.skipped, tally.shed});
  done_(tally);
}

}  // namespace kvdepot::depot
