#include "server/memory/recovery.h"

#include <spdlog/spdlog.h>

#include <set>

#include "common/status.h"
#include "server/memory/allocator.h"

namespace kvdepot::memory {
namespace {

using Place = Catalog::Place;

uint64_t StartOf(const Place& place) { return uint64_t{place.start} * Allocator::kAlignment; }
uint64_t EndOf(const Place& place) {
  return StartOf(place) + uint64_t{place.length} * Allocator::kAlignment;
}

// The size of each segment, by its number.
using Sizes = std::map<uint32_t, uint64_t>;

// A pool that has been resized has segments of any size. Each first gets as much as its objects
// need, and only then as much as is left.
Sizes ChooseSizes(const Catalog& catalog, std::span<const Catalog::Id> ids, uint64_t bytes,
                  uint64_t segment_bytes) {
  Sizes sizes;
  for (const Catalog::Id id : ids) {
    const Catalog::Record record = catalog.Read(id);
    if (record.label.empty()) continue;
    for (const Place& place : record.places) {
      sizes[place.segment] = std::max(sizes[place.segment], RoundUp(EndOf(place), kPageBytes));
    }
  }
  for (auto& [number, size] : sizes) {
    size = std::min({size, segment_bytes, bytes});
    bytes -= size;
  }
  for (auto& [number, size] : sizes) {
    const uint64_t more = std::min(segment_bytes - size, bytes);
    size += more;
    bytes -= more;
  }
  return sizes;
}

class Recovery {
 public:
  explicit Recovery(const PoolFolder& folder) : folder_(folder) {}

  absl::StatusOr<Recovered> Run(UniqueFd catalog_file, uint64_t bytes, uint64_t segment_bytes) {
    std::vector<Catalog::Id> ids;
    KVD_ASSIGN_OR_RETURN(result_.catalog, Catalog::Load(std::move(catalog_file), ids));
    Catalog& catalog = *result_.catalog;
    sizes_ = ChooseSizes(catalog, ids, bytes, segment_bytes);
    for (const Catalog::Id id : ids) Sort(id);
    KVD_RETURN_IF_ERROR(ReserveSegments());
    KVD_RETURN_IF_ERROR(CheckSegments());

    catalog.SetState(Catalog::State::kUnstamped);
    for (const auto& [number, kept] : result_.segments) {
      KVD_RETURN_IF_ERROR(folder_.MapSegment(number, kept.segment.memory()));
    }
    KVD_RETURN_IF_ERROR(RenewWrittenPages());
    for (const Catalog::Id id : dropped_) catalog.Remove(id);
    return std::move(result_);
  }

 private:
  void Sort(Catalog::Id id) {
    const Catalog::Record record = result_.catalog->Read(id);
    const bool fits = std::ranges::all_of(record.places, [this](const Place& place) {
      return EndOf(place) <= sizes_[place.segment];
    });
    if (record.label.empty()) {
      being_written_.insert(being_written_.end(), record.places.begin(), record.places.end());
    } else if (fits) {
      held_.insert(held_.end(), record.places.begin(), record.places.end());
      result_.records.push_back(id);
      return;
    } else {
      ++result_.left_out;
    }
    dropped_.push_back(id);
  }

  absl::Status ReserveSegments() {
    std::ranges::sort(held_);
    for (const Place& place : held_) {
      if (!result_.segments.contains(place.segment)) {
        KVD_ASSIGN_OR_RETURN(Segment segment, Segment::Reserve(sizes_[place.segment]));
        result_.segments.emplace(place.segment, Recovered::Kept{std::move(segment)});
      }
      auto& [segment, used] = result_.segments.at(place.segment);
      const Extent extent = segment.memory().subspan(StartOf(place), EndOf(place) - StartOf(place));
      if (!used.empty() && used.back().end() > extent.begin()) {
        return absl::DataLossError("two objects in the catalog overlap");
      }
      used.push_back(extent);
    }
    return absl::OkStatus();
  }

  absl::Status CheckSegments() const {
    const Catalog& catalog = *result_.catalog;
    const bool is_stamped = catalog.state() == Catalog::State::kStamped;
    for (const auto& [number, kept] : result_.segments) {
      KVD_RETURN_IF_ERROR(
          folder_.CheckSegment(number, kept.used.back().end() - kept.segment.memory().begin(),
                               is_stamped ? std::optional(catalog.stamp()) : std::nullopt));
    }
    return absl::OkStatus();
  }

  // A segment that holds no object gets a new file, and so needs none of this.
  absl::Status RenewWrittenPages() const {
    std::set<std::pair<uint32_t, uint64_t>> pages;
    for (const Place& place : being_written_) {
      if (!result_.segments.contains(place.segment)) continue;
      const uint64_t end = std::min(EndOf(place), sizes_.at(place.segment));
      const uint64_t first = StartOf(place) - StartOf(place) % kHugePageBytes;
      for (uint64_t offset = first; offset < end; offset += kHugePageBytes) {
        pages.emplace(place.segment, offset);
      }
    }
    for (const auto& [number, offset] : pages) {
      result_.catalog->SetState(Catalog::State::kRepairing);
      KVD_RETURN_IF_ERROR(
          folder_.RenewPage(number, result_.segments.at(number).segment.memory(), offset));
      result_.catalog->SetState(Catalog::State::kUnstamped);
    }
    return absl::OkStatus();
  }

  const PoolFolder& folder_;
  Sizes sizes_;
  Recovered result_;
  std::vector<Place> held_;
  std::vector<Place> being_written_;
  std::vector<Catalog::Id> dropped_;
};

// The result has no catalog if the folder has none.
absl::StatusOr<Recovered> TryRecovery(const PoolFolder& folder, uint64_t bytes,
                                      uint64_t segment_bytes) {
  KVD_ASSIGN_OR_RETURN(UniqueFd file, folder.OpenCatalog());
  if (!file.valid()) return Recovered();
  return Recovery(folder).Run(std::move(file), bytes, segment_bytes);
}

}  // namespace

absl::StatusOr<Recovered> Recover(const PoolFolder& folder, uint64_t bytes,
                                  uint64_t segment_bytes) {
  absl::StatusOr<Recovered> recovered = TryRecovery(folder, bytes, segment_bytes);
  if (!recovered.ok()) {
    spdlog::warn("the pool in host_pool.path cannot be used, so this is a cold start: {}",
                 MessageOf(recovered.status()));
    recovered = Recovered();
  }
  if (!recovered->catalog) {
    KVD_ASSIGN_OR_RETURN(UniqueFd file, folder.ReplaceCatalog());
    KVD_ASSIGN_OR_RETURN(recovered->catalog, Catalog::Create(std::move(file)));
  }
  KVD_RETURN_IF_ERROR(folder.RemoveSegmentsExcept(
      [&](uint32_t number) { return recovered->segments.contains(number); }));
  return recovered;
}

}  // namespace kvdepot::memory
