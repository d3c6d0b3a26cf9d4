#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "kvdepot/key.h"

namespace kvdepot::cache {

// Why the host pool lacks a chunk that an engine has tried to store.
struct Loss {
  enum class Cause : uint8_t { kEvicted, kDeclined, kShed, kExpired, kPurged };

  Cause cause = Cause::kEvicted;
  uint32_t at = 0;  // Whole seconds since 1970.
};

// The latest loss of each chunk, in 8 bytes, as far as a table of fixed size has room. A chunk has
// one bucket, which forgets its oldest entry first. Not thread-safe.
class Losses {
 public:
  // With no room, it remembers nothing.
  explicit Losses(size_t chunks) : buckets_(chunks / kBucketEntries) {}

  void Add(const Key& name_space, const Key& key, Loss::Cause cause);
  std::optional<Loss> Find(const Key& name_space, const Key& key) const;

 private:
  static constexpr size_t kBucketEntries = 8;

  struct Entry {
    uint32_t at = 0;  // 0 if it is empty.
    uint32_t fingerprint : 29 = 0;
    uint32_t cause : 3 = 0;
  };
  struct alignas(64) Bucket {
    std::array<Entry, kBucketEntries> newest_first;
  };

  // The bucket, and the fingerprint.
  std::pair<size_t, uint32_t> PlaceOf(const Key& name_space, const Key& key) const;

  std::vector<Bucket> buckets_;
};

}  // namespace kvdepot::cache
