#pragma once

#include <array>

#include "server/cache/policy/kind.h"

namespace kvdepot::cache {

// Learns how soon chunks of each kind are used again, cached or not, and from that what it is worth
// to keep them. Time passes in epochs. Not thread-safe.
class ReuseModel {
 public:
  static constexpr uint32_t kEpochsPerPool = 16;
  static constexpr uint32_t kHorizon = 16 * kEpochsPerPool;  // Nothing older is worth anything.
  static constexpr size_t kBins = 16;                        // Of age: two for each doubling.

  // Chunks that were used together, and are watched for their next use.
  struct Watch {
    uint32_t epoch = 0;
    uint32_t chunks = 0;
    Kind kind = 0;
  };

  ReuseModel() { Learn(); }

  uint32_t epoch() const { return epoch_; }
  void AdvanceTo(uint32_t epoch);

  // Evidence is weighed in requests, since the chunks of one share their fate.
  void CountRequest(size_t chunks);

  // A watch ends at most once: by a use, or because it can no longer be followed.
  Watch Start(Kind kind, uint32_t chunks);
  void Reused(const Watch& watch);
  void Abandon(const Watch& watch);

  // The hits to expect for each epoch that a chunk is kept. It never rises with age.
  double Worth(Kind kind, double age) const;

 private:
  using Table = std::array<std::array<double, kBins>, kKinds>;

  void EndEpoch();
  void Learn();
  // The rate at which chunks that have reached an age are reused.
  Table EstimateRates() const;

  uint32_t epoch_ = 0;
  uint64_t requests_in_epoch_ = 0;
  std::array<std::array<uint64_t, kKinds>, kHorizon> watched_{};  // Chunks, in a ring by epoch.

  // The evidence, which fades.
  double requests_ = 0;
  double requested_chunks_ = 0;
  Table reused_{};  // Chunks.
  Table waited_{};  // Chunks times epochs.

  Table worth_{};  // At the start of each bin.
};

}  // namespace kvdepot::cache
