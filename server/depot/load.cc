#include "server/depot/load.h"

#include <cmath>

#include "common/status.h"

namespace kvdepot::depot {
namespace {

using transfer::Route;

constexpr size_t kChunksFoundAtOnce = 32;
// Thinner layers share a pass, which would otherwise take longer to start than to copy.
constexpr uint64_t kSmallestPassBytes = kMiB;
// Turning to another chunk takes about as long as copying this much of it.
constexpr double kChunkOverheadBytes = 24 * kKiB;

}  // namespace

// Each pass pays the overhead of every chunk again, but the worker is idle during the first pass.
// The sum of the two is least when they are equal.
uint32_t LayersInPass(uint32_t layers, size_t chunks, uint64_t bytes) {
  if (bytes <= kSmallestPassBytes) return layers;
  const auto fewest = static_cast<uint32_t>((kSmallestPassBytes * layers - 1) / bytes + 1);
  const double passes =
      std::sqrt(static_cast<double>(bytes) / (static_cast<double>(chunks) * kChunkOverheadBytes));
  return std::max(fewest, static_cast<uint32_t>(layers / std::max(passes, 1.0)));
}

Load::Load(std::shared_ptr<Attachment> attachment, Transfer transfer, bool by_layer,
           cache::Cache& cache, Counters& counters, LoadCallback done)
    : Operation(transfer::Direction::kScatter, std::move(attachment), std::move(transfer),
                counters),
      done_(std::move(done)),
      by_layer_(by_layer),
      cache_(cache),
      missing_(keys().size()),
      copied_(keys().size()) {
  for (const layout::TransferGroup& group : this->attachment().grouping.groups) {
    layers_ = std::max(layers_, group.layers.back() + 1);
    remaining_bytes_ += keys().size() * group.object_bytes();
  }
  layers_in_pass_ = by_layer_ ? LayersInPass(layers_, keys().size(), remaining_bytes_) : layers_;
}

void Load::OnAdmitted() {
  for (const cache::Space& space : attachment().spaces) {
    leased_.push_back(share_ ? cache::LeasedChunks(*share_, space, keys()) : cache::LeasedChunks());
  }
  if (on_admitted_) on_admitted_();
}

void Load::Abort(const absl::Status& status) {
  share_.reset();
  MarkFailed(status);
  if (on_end_) on_end_(status);
  done_(status);
}

transfer::Piece Load::NextPiece(uint64_t max_cost) {
  transfer::Piece piece{.awaited = by_layer_};
  Flight& flight = flights_.emplace_back(Flight{.chunks = {next_chunk_, next_chunk_}});
  for (; next_chunk_ < keys().size(); flight.chunks.end = ++next_chunk_) {
    if (next_chunk_ * plans().size() == sources_.size()) FindMore();
    if (!HasMore() || !Add(next_chunk_, max_cost, piece, flight)) break;
  }
  if (next_chunk_ == keys().size()) {
    next_chunk_ = 0;
    first_layer_ += layers_in_pass_;
    if (HasMore()) flight.finished_layers = first_layer_;
  }
  remaining_bytes_ -= flight.bytes;

  absl::Status status = Interruption();
  if (status.ok()) status = Claim(ChunksInFlight());
  if (status.ok()) return piece;
  Stop(status);
  flight = {};
  return {};
}

std::span<Load::Source> Load::SourcesOf(uint32_t chunk) {
  return std::span(sources_).subspan(chunk * plans().size(), plans().size());
}

void Load::FindMore() {
  const uint32_t first = next_chunk_;
  const auto end = static_cast<uint32_t>(std::min(first + kChunksFoundAtOnce, keys().size()));
  sources_.resize(end * plans().size());
  for (size_t group = 0; group < plans().size(); ++group) {
    const std::vector<const cache::Object*> objects = Find(group, {first, end});
    for (uint32_t chunk = first; chunk < end; ++chunk) {
      Source& source = SourcesOf(chunk)[group];
      source.object = objects[chunk - first];
      if (source.object == nullptr) {
        if (plans()[group].Copies(chunk)) Miss(chunk);
      } else if (gpu_cache() != nullptr) {
        source.gpu_copy = gpu_cache()->Find(*source.object, sequence());
      }
    }
  }
}

std::vector<const cache::Object*> Load::Find(size_t group, ChunkRange chunks) {
  const auto needed = [&](size_t i) { return plans()[group].Copies(chunks.first + i); };
  std::vector<const cache::Object*> objects(chunks.end - chunks.first);
  bool has_all = true;
  for (size_t i = 0; i < objects.size(); ++i) {
    if (!needed(i)) continue;
    objects[i] = leased_[group].Find(chunks.first + i);
    has_all &= objects[i] != nullptr;
  }
  if (has_all) return objects;
  const cache::Pins& pins = pins_.emplace_back(cache_.Pin(
      attachment().spaces[group], std::span(keys()).subspan(chunks.first, objects.size()), needed));
  for (size_t i = 0; i < objects.size(); ++i) objects[i] = pins[i];
  return objects;
}

void Load::Miss(uint32_t chunk) {
  missing_[chunk] = true;
  if (result_.failure.ok()) {
    result_.failure = absl::NotFoundError(
        fmt::format("chunk {} is not cached; load under a lease, and only up to its hit", chunk));
  }
  if (!FailsByChunk()) Stop(result_.failure);
}

bool Load::Add(uint32_t chunk, uint64_t max_cost, transfer::Piece& piece, Flight& flight) {
  const std::span<Source> sources = SourcesOf(chunk);
  uint64_t cost = piece.cost;
  for (size_t group = 0; group < sources.size(); ++group) {
    const auto& [object, gpu_copy] = sources[group];
    if (object == nullptr) continue;
    if (!gpu_copy && object->gpu_only()) return false;
    cost += FormOf(group, *object, gpu_copy ? Route::kGpuCache : Route::kHostPool).cost();
  }
  if (piece.cost > 0 && cost > max_cost) return false;

  for (size_t group = 0; group < sources.size(); ++group) {
    const cache::Object* const object = sources[group].object;
    if (object == nullptr) continue;
    const auto [route, gpu_copy] = ChooseRoute(sources[group], flight);
    const transfer::Form form = FormOf(group, *object, route);
    if (form.layers == 0) continue;
    piece.Add(form, {&object->bytes(), gpu_copy}, plans()[group].SlotsOf(chunk));
    flight.bytes += form.layers * form.geometry->layer_bytes;
  }
  return true;
}

std::pair<Route, std::byte*> Load::ChooseRoute(const Source& source, Flight& flight) {
  if (source.gpu_copy) return {Route::kGpuCache, source.gpu_copy.get()};
  if (gpu_cache() == nullptr || by_layer_) return {Route::kHostPool, nullptr};
  const cache::GpuCache::Copy room =
      gpu_cache()->Reserve(source.object->stored_bytes(), sequence());
  if (!room) return {Route::kHostPool, nullptr};
  flight.promotions.push_back({source.object, room});
  return {Route::kPromotion, room.get()};
}

transfer::Form Load::FormOf(size_t group, const cache::Object& object, Route route) const {
  const std::vector<uint32_t>& layers = attachment().grouping.groups[group].layers;
  const auto first = std::ranges::lower_bound(layers, first_layer_);
  const auto end = std::ranges::lower_bound(layers, first_layer_ + layers_in_pass_);
  return transfer::Form::Paged(route, *plans()[group].geometry, object.coded(),
                               first - layers.begin(), end - first);
}

void Load::PieceEnded(const transfer::Piece& /*piece*/, const absl::Status& status) {
  Flight flight = std::move(flights_.front());
  flights_.pop_front();
  Narrow(ChunksInFlight());
  if (!status.ok()) {
    Stop(status);
    return;
  }
  if (flight.finished_layers > 0 && result_.failure.ok()) MarkLayersLoaded(flight.finished_layers);
  for (auto& [object, copy] : flight.promotions) {
    gpu_cache()->Insert(*object, std::move(copy), sequence());
  }
  std::fill(copied_.begin() + flight.chunks.first, copied_.begin() + flight.chunks.end, true);
  result_.bytes += flight.bytes;
}

void Load::Finish() {
  sources_.clear();
  pins_.clear();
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
  if (on_end_) on_end_(result_.failure);
  done_(std::move(result_));
}

bool Load::FailsByChunk() const {
  return !by_layer_ && attachment().spaces.size() == 1 && !attachment().spaces.front().reach;
}

ChunkRange Load::ChunksInFlight() const {
  ChunkRange all;
  for (const Flight& flight : flights_) {
    if (flight.chunks.empty()) continue;
    all = {all.empty() ? flight.chunks.first : std::min(all.first, flight.chunks.first),
           std::max(all.end, flight.chunks.end)};
  }
  return all;
}

void Load::Stop(const absl::Status& cause) {
  result_.failure.Update(cause);
  first_layer_ = layers_;
}

}  // namespace kvdepot::depot
