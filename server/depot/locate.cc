// What the depot tells a router of the chunks that this machine holds.

#include <absl/container/flat_hash_map.h>

#include "common/status.h"
#include "server/depot/depot.h"

namespace kvdepot::depot {
namespace {

// Whether the disk has each object of the space, coded or not.
std::vector<bool> ContentsOfDisk(LowerTier* disk, const cache::Space& space,
                                 const LocateRequest& request) {
  std::vector<bool> held(request.keys.size());
  if (disk == nullptr) return held;
  absl::flat_hash_map<uint32_t, std::optional<Generations::Stamp>> stamps;  // By salt.
  std::vector<tiers::Record> records;
  std::vector<size_t> askers;
  for (size_t i = 0; i < request.keys.size(); ++i) {
    const auto [entry, is_new] = stamps.try_emplace(request.salts[i]);
    std::optional<Generations::Stamp>& stamp = entry->second;
    if (is_new) stamp = disk->generations().Find(space.name_space, request.salts[i]);
    for (const bool coded : {false, true}) {
      if (!stamp || space.StoredBytes(coded) == 0) continue;
      records.push_back(stamp->RecordOf(space, request.keys[i], coded));
      askers.push_back(i);
    }
  }
  const std::vector<bool> found = disk->tier().Contains(records, absl::InfiniteFuture());
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i]) held[askers[i]] = true;
  }
  return held;
}

}  // namespace

absl::StatusOr<std::vector<uint8_t>> Depot::Locate(const LocateRequest& request) {
  KVD_RETURN_IF_ERROR(Find(request.attachment).status());
  std::vector<cache::Space> spaces =
      FetchFor(request.attachment, LookupRequest::Ranks::kLocal).spaces;
  const auto is_partial = [](const cache::Space& space) { return space.reach.has_value(); };
  if (!std::ranges::all_of(spaces, is_partial)) std::erase_if(spaces, is_partial);

  std::vector<uint8_t> places(request.keys.size());
  if (spaces.empty()) return places;
  std::vector<bool> all_in_host(places.size(), true);
  std::vector<bool> all_on_disk = all_in_host;
  std::vector<bool> all_in_either = all_in_host;
  for (const cache::Space& space : spaces) {
    const std::vector<bool> in_host = cache_.Contents(space, request.keys);
    const std::vector<bool> on_disk = ContentsOfDisk(tiers_.disk(), space, request);
    for (size_t i = 0; i < places.size(); ++i) {
      if (!in_host[i]) all_in_host[i] = false;
      if (!on_disk[i]) all_on_disk[i] = false;
      if (!in_host[i] && !on_disk[i]) all_in_either[i] = false;
    }
  }
  for (size_t i = 0; i < places.size(); ++i) {
    if (all_in_host[i]) places[i] |= LocateRequest::kInHostPool;
    if (all_in_host[i] ? all_on_disk[i] : all_in_either[i]) places[i] |= LocateRequest::kOnDisk;
  }
  return places;
}

}  // namespace kvdepot::depot
