// Several records in one value, for a store in which each request is costly. docs/formats.md
// promises their bytes to users.
//
// A pack holds consecutive chunks of one prompt, under the key of the first: a table of their
// headers, and then their values. So a record is either the first of a pack, or in its parent's,
// and a reader finds a prompt by following the tables. Some records, chosen by their ids, always
// start a pack, so that it can follow many stretches of a long prompt at once.

#pragma once

#include <absl/container/flat_hash_map.h>

#include "server/tiers/helper/store.h"
#include "server/tiers/parts.h"

namespace kvdepot::tiers::helper {

// A larger record is stored in parts of this size, and is never packed.
inline constexpr uint64_t kPartBytes = 8 * kMiB;
inline constexpr size_t kMostInPack = 64;
inline constexpr uint64_t kLongestTable = kMostInPack * sizeof(PartHeader);

// The headers of the records in a value, from its first kLongestTable bytes.
std::vector<PartHeader> TableIn(std::span<const std::byte> start);

// Divides the chosen records, given by index, into packs.
std::vector<std::vector<size_t>> PlanPacks(std::span<const Record> records,
                                           std::span<const size_t> chosen);

// Finds records in packs, and remembers where it has seen the most recent. Thread-safe.
class Packs {
 public:
  struct Place {
    // Where the value of a record of this size starts.
    uint64_t OffsetFor(uint64_t value_bytes) const {
      return (records > 1 ? records * sizeof(PartHeader) : 0) + index * value_bytes;
    }

    Key pack{};  // The id of its first record.
    uint8_t index = 0;
    uint8_t records = 1;
  };
  enum class Memory { kTrust, kConfirm };

  static constexpr size_t kMostRemembered = size_t{1} << 17;

  // The store must outlive it.
  explicit Packs(Store& store) : store_(store) {}

  // Sets the places of the records that it finds, even if it fails. It skips those that have parts.
  absl::Status Find(std::span<const Record> records, Memory memory,
                    std::span<std::optional<Place>> places, absl::Time deadline);

  void Remember(const Key& id, const Place& place);
  void Forget(const Key& id);

 private:
  class Search;

  std::optional<Place> Recall(const Key& id) const;

  Store& store_;

  mutable absl::Mutex mutex_;
  // When the newer is half of kMostRemembered, it replaces the older.
  absl::flat_hash_map<Key, Place> newer_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Key, Place> older_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::tiers::helper
