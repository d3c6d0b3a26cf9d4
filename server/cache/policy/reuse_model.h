#pragma once

#include <array>

#include "server/cache/policy/policy.h"
#include "server/cache/policy/traits.h"

namespace kvdepot::cache {

// Learns how soon chunks with each combination of traits are used again, cached or not, and from
// that what it is worth to keep them. It is a life table: for each bin of age, it sets the chunks
// that came back against the time that chunks waited there. So those that are still awaited count
// as evidence too. Not thread-safe.
class ReuseModel {
 public:
  static constexpr size_t kBins = 56;  // Two for each doubling, from a millisecond to three days.
  static Time StartOf(size_t bin);

  // Chunks that were used together, and wait for their next use.
  struct Group {
    uint32_t chunks = 0;
    Traits traits = 0;
    uint8_t bin = 0;  // Of their age.
  };

  // Evidence is weighed in requests, since the chunks of one share their fate.
  void CountRequest(size_t chunks, Time now);

  // Each Enter is followed by one Leave, at the times at which these things happened.
  void Enter(const Group& group, Time time) { Change(group, group.chunks, time); }
  void Leave(const Group& group, Time time) { Change(group, -1.0 * group.chunks, time); }
  void CountReuse(const Group& group) { reused_[group.traits][group.bin] += group.chunks; }

  // Until enough has come back, Worth means nothing.
  bool has_evidence() const { return has_evidence_; }
  // The hits to expect for each nanosecond that a chunk is kept. It rises with age while the chunk
  // nears the time at which such chunks come back.
  double Worth(Traits traits, Time age) const;

 private:
  using Bins = std::array<double, kBins>;
  using Table = std::array<Bins, kCombinations>;

  void Change(const Group& group, double chunks, Time time);
  void Learn(Time now);
  // These fill `rates` with the rate at which chunks that have reached an age are reused.
  void EstimateByAge(Table& rates) const;
  template <typename ClassOf>
  void Correct(Table& rates, ClassOf class_of, bool by_age) const;
  double request_chunks() const { return requested_chunks_ / requests_; }

  Time learnt_at_ = 0;
  size_t requests_since_ = 0;
  Table waiting_{};  // Chunks.

  // The evidence, which fades.
  double requests_ = 0;
  double requested_chunks_ = 0;
  Table reused_{};  // Chunks.
  Table waited_{};  // Chunks times nanoseconds, but for `waiting_` times those since `learnt_at_`.

  bool has_evidence_ = false;
  Table worth_{};  // At the start of each bin.
};

}  // namespace kvdepot::cache
