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

class Recovery {
 public:
  Recovery(const PoolFolder& folder, std::span<const Extent> segments)
      : folder_(folder), segments_(segments) {}

  absl::StatusOr<Recovered> Run(UniqueFd catalog_file) {
    std::vector<Catalog::Id> ids;
    KVD_ASSIGN_OR_RETURN(result_.catalog, Catalog::Load(std::move(catalog_file), ids));
    for (const Catalog::Id id : ids) Sort(id);
    KVD_RETURN_IF_ERROR(CheckSegments());

    Catalog& catalog = *result_.catalog;
    catalog.SetState(Catalog::State::kUnstamped);
    for (const auto& [number, used] : result_.used) {
      KVD_RETURN_IF_ERROR(folder_.MapSegment(number, segments_[number]));
    }
    KVD_RETURN_IF_ERROR(RenewWrittenPages());
    for (const Catalog::Id id : dropped_) catalog.Remove(id);
    return std::move(result_);
  }

 private:
  void Sort(Catalog::Id id) {
    const Catalog::Record record = result_.catalog->Read(id);
    const bool fits = std::ranges::all_of(record.places, [this](const Place& place) {
      return place.segment < segments_.size() && EndOf(place) <= segments_[place.segment].size();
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

  absl::Status CheckSegments() {
    std::ranges::sort(held_);
    for (const Place& place : held_) {
      std::vector<Extent>& used = result_.used[place.segment];
      const Extent extent =
          segments_[place.segment].subspan(StartOf(place), EndOf(place) - StartOf(place));
      if (!used.empty() && used.back().end() > extent.begin()) {
        return absl::DataLossError("two objects in the catalog overlap");
      }
      used.push_back(extent);
    }
    const Catalog& catalog = *result_.catalog;
    const bool is_stamped = catalog.state() == Catalog::State::kStamped;
    for (const auto& [number, used] : result_.used) {
      KVD_RETURN_IF_ERROR(
          folder_.CheckSegment(number, used.back().end() - segments_[number].begin(),
                               is_stamped ? std::optional(catalog.stamp()) : std::nullopt));
    }
    return absl::OkStatus();
  }

  // A segment that holds no object gets a new file, and so needs none of this.
  absl::Status RenewWrittenPages() const {
    std::set<std::pair<uint32_t, uint64_t>> pages;
    for (const Place& place : being_written_) {
      if (!result_.used.contains(place.segment)) continue;
      const uint64_t end = std::min(EndOf(place), segments_[place.segment].size());
      const uint64_t first = StartOf(place) - StartOf(place) % kHugePageBytes;
      for (uint64_t offset = first; offset < end; offset += kHugePageBytes) {
        pages.emplace(place.segment, offset);
      }
    }
    for (const auto& [number, offset] : pages) {
      result_.catalog->SetState(Catalog::State::kRepairing);
      KVD_RETURN_IF_ERROR(folder_.RenewPage(number, segments_[number], offset));
      result_.catalog->SetState(Catalog::State::kUnstamped);
    }
    return absl::OkStatus();
  }

  const PoolFolder& folder_;
  const std::span<const Extent> segments_;
  Recovered result_;
  std::vector<Place> held_;
  std::vector<Place> being_written_;
  std::vector<Catalog::Id> dropped_;
};

// The result has no catalog if the folder has none.
absl::StatusOr<Recovered> TryRecovery(const PoolFolder& folder, std::span<const Extent> segments) {
  KVD_ASSIGN_OR_RETURN(UniqueFd file, folder.OpenCatalog());
  if (!file.valid()) return Recovered();
  return Recovery(folder, segments).Run(std::move(file));
}

}  // namespace

absl::StatusOr<Recovered> Recover(const PoolFolder& folder, std::span<const Extent> segments) {
  absl::StatusOr<Recovered> recovered = TryRecovery(folder, segments);
  if (!recovered.ok()) {
    spdlog::warn("the pool in host_pool.path cannot be used, so this is a cold start: {}",
                 MessageOf(recovered.status()));
    recovered = Recovered();
  }
  if (!recovered->catalog) {
    KVD_ASSIGN_OR_RETURN(UniqueFd file, folder.ReplaceCatalog());
    KVD_ASSIGN_OR_RETURN(recovered->catalog, Catalog::Create(std::move(file)));
  }
  KVD_RETURN_IF_ERROR(folder.RemoveSegmentsFrom(segments.size()));
  return recovered;
}

}  // namespace kvdepot::memory
