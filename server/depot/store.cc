#include "server/depot/store.h"

#include <fmt/format.h>

#include "common/text.h"
#include "server/depot/write_back.h"

namespace kvdepot::depot {
namespace {

// Coding takes kernels, and each of those takes a time slice from a busy worker. So it is left out
// for the small stores of decoding, and while neither room nor PCIe is short.
bool CodingPays(uint64_t bytes, const cache::Cache& cache, const transfer::Queue& loads) {
  constexpr uint64_t kSmallestStore = 16 * kMiB;
  constexpr double kFullPool = 0.5;  // What is stored from then on will be there when it is full.
  constexpr auto kRecently = std::chrono::minutes(1);
  return bytes >= kSmallestStore &&
         (cache.fullness() >= kFullPool || loads.HadBacklogWithin(kRecently));
}

std::string WarningOf(cache::Shortage shortage, const std::string& tenant) {
  const auto [limit, setting] =
      shortage == cache::Shortage::kQuota   ? std::pair("its quota", "the quota")
      : shortage == cache::Shortage::kIndex ? std::pair("the index", "host_pool.max_objects")
                                            : std::pair("the host pool", "host_pool.size");
  return fmt::format(
      "stores of tenant {} are being shed: {} is full of objects that are pinned, leased, or part "
      "of the same prompt; unpin some, or raise {}",
      Quote(tenant), limit, setting);
}

}  // namespace

Store::Store(std::shared_ptr<Attachment> attachment, StoreRequest request, transfer::Codec codec,
             cache::Cache& cache, Counters& counters, StoreCallback done)
    : Operation(transfer::Direction::kGather, std::move(attachment), std::move(request.transfer),
                counters),
      done_(std::move(done)),
      codec_(codec),
      cache_(cache) {
  const transfer::Device* const device = this->attachment().memory.device;
  writer_.emplace(
      cache, this->attachment().spaces,
      cache::Chain{keys(), request.position, request.parent, request.ends_request,
                   this->attachment().holder.instance, /*is_fetched=*/false, request.salt},
      device != nullptr ? device->info().numa_node : memory::kAnyNode);
}

void Store::OnAdmitted() {
  const transfer::Queue& loads = attachment().memory.device->executor().loads();
  encodes_ = codec_ == transfer::Codec::kLossless ||
             (codec_ == transfer::Codec::kAuto && CodingPays(remaining_bytes(), cache_, loads));
}

void Store::Shed() {
  writer_.reset();
  const auto objects = static_cast<uint32_t>(keys().size() * attachment().spaces.size());
  counters().shed_objects += objects;
  cache_.NoteShed(attachment().account->id, keys());
  done_(cache::StoreTally{.shed = objects});
}

void Store::Abort(const absl::Status& status) {
  writer_.reset();
  MarkFailed(status);
  done_(status);
}

transfer::Piece Store::NextPiece(uint64_t max_cost) {
  Flight& flight = flights_.emplace_back();
  failure_ = Interruption();

  // The last piece is small, since nothing is copied while it is being published.
  constexpr uint64_t kLastPieceBytes = 4 * kMiB;
  max_cost = std::min(max_cost, std::max(remaining_bytes(), 2 * kLastPieceBytes) - kLastPieceBytes);
  transfer::Piece piece;
  while (HasMore() && piece.cost <= max_cost / 2) {
    for (cache::Writer::Reservation& room : Reserve(max_cost - piece.cost)) {
      Target& target = flight.emplace_back(Target{std::move(room)});
      const layout::CopyPlan& plan = plans()[target.room.space];
      auto form = transfer::Form::Paged(transfer::Route::kHostPool, *plan.geometry,
                                        target.room.coded, 0, plan.geometry->layers());
      if (gpu_cache() != nullptr) {
        target.gpu_copy = gpu_cache()->Reserve(form.layers * form.layer_bytes, sequence());
        if (target.gpu_copy) form.route = transfer::Route::kGpuCache;
      }
      target.index = piece.Add(form, {&target.room.bytes, target.gpu_copy.get()},
                               plan.SlotsOf(target.room.chunk));
    }
  }
  return piece;
}

std::vector<cache::Writer::Reservation> Store::Reserve(uint64_t max_bytes) {
  if (retries_.empty()) {
    return writer_->Reserve(
        max_bytes, [this](size_t group, uint32_t chunk) { return plans()[group].Copies(chunk); },
        [this](size_t group, uint32_t) { return encodes_ && plans()[group].geometry->can_encode; });
  }
  std::vector<cache::Writer::Need> needs;
  for (uint64_t bytes = 0; !retries_.empty(); retries_.pop_front()) {
    bytes += attachment().spaces[retries_.front().space].object_bytes;
    if (bytes > max_bytes && !needs.empty()) break;
    needs.push_back(retries_.front());
  }
  return writer_->ReserveAgain(needs);
}

void Store::PieceEnded(const transfer::Piece& piece, const absl::Status& status) {
  failure_.Update(status);
  // A worker that has given up may already have overwritten what was just read.
  failure_.Update(Interruption());
  if (failure_.ok()) Publish(piece, flights_.front());
  flights_.pop_front();
}

void Store::Publish(const transfer::Piece& piece, Flight& flight) {
  std::vector<cache::Writer::Reservation> filled;
  std::vector<cache::GpuCache::Copy> gpu_copies;
  for (auto& [room, gpu_copy, index] : flight) {
    if (piece[index].overflowed != 0) {
      retries_.push_back({room.chunk, room.space, /*coded=*/false});
      continue;
    }
    room.gpu_only = gpu_copy != nullptr;
    filled.push_back(std::move(room));
    gpu_copies.push_back(std::move(gpu_copy));
  }
  // When most is copied twice, the rest is not worth trying.
  if (2 * filled.size() < flight.size()) encodes_ = false;

  cache::Pins gpu_only = writer_->Publish(std::move(filled));
  if (gpu_only.size() == 0) return;
  for (size_t i = 0; i < gpu_only.size(); ++i) {
    if (gpu_only[i] != nullptr) gpu_cache()->Insert(*gpu_only[i], gpu_copies[i], sequence());
  }
  attachment().memory.device->executor().Post(
      std::make_shared<WriteBack>(owner(), std::move(gpu_only), std::move(gpu_copies)));
}

void Store::Finish() {
  const cache::StoreTally tally = writer_->tally();
  writer_.reset();
  CountBytes(tally.stored_bytes);
  counters().shed_objects += tally.shed;
  if (tally.shortage != cache::Shortage::kNone) {
    counters().warnings.Raise(WarningOf(tally.shortage, attachment().identity.tenant));
  }
  if (!failure_.ok()) {
    Abort(failure_);
    return;
  }
  MarkSucceeded({tally.stored_bytes, tally.stored, tally.present, tally.skipped, tally.shed});
  done_(tally);
}

}  // namespace kvdepot::depot
