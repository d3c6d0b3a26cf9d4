#pragma once

#include "server/cache/policy/policy.h"
#include "server/cache/policy/recent_map.h"
#include "server/cache/policy/reuse_model.h"

namespace kvdepot::cache {

// Follows prompts from request to request, also after they were evicted, and keeps the kinds that
// it sees come back. docs/eviction.md gives the whole picture.
//
// A request is its lookup, which alone shows the whole prompt, and shows it once. Its stores come
// in parts, and from every rank, so they only collect the kinds that the lookup left for them.
class AdaptivePolicy final : public Policy {
 public:
  std::vector<Kind> OnLookup(uint64_t scope, std::span<const Key> keys, size_t hit) override;
  std::vector<Kind> OnStore(uint64_t scope, const Key* parent, std::span<const Key> keys) override;
  void Advance(uint64_t now) override;
  size_t Choose(std::span<const Candidate> candidates) const override;

 private:
  using Id = uint64_t;  // Of a chunk in a scope. A collision could only misjudge an object.

  // The history. A key names all that came before it, so a few marks stand for a whole prompt.
  struct Mark {
    ReuseModel::Watch watch;  // On the chunks since the mark before.
    uint16_t turn = 0;
    bool ends_prompt = false;  // Of the last request that came by.
  };
  // What a lookup leaves on each chunk that it missed.
  struct Note {
    uint32_t epoch = 0;
    Kind kind = 0;
    bool stored = false;
  };

  // Whether a request that has not been scheduled yet is asking again.
  bool IsRepeat(Id last);
  // Notes that a chunk at turn 0 has come back.
  void OnSecondUse(const Mark& mark, bool missed);
  // Whether only prompts that nobody comes back to have been stored of late.
  bool IsScanning() const;
  // The same, or else a batch that will be read later.
  bool MayBeScanning() const;
  // In epochs.
  double AgeOf(const Candidate& candidate) const;

  // Both extend `kinds`, which covers a prefix of `ids`: by one mark up to `end`, or by several
  // over all the rest.
  void MarkUpTo(size_t end, std::span<const Id> ids, size_t turn, Kind kind,
                std::vector<Kind>& kinds);
  void MarkRest(std::span<const Id> ids, size_t turn, Kind kind, std::vector<Kind>& kinds);

  ReuseModel model_;
  RecentMap<Mark> marks_;
  RecentMap<Note> notes_;
  uint64_t now_ = 0;
  uint64_t last_second_use_ = 0;  // When a chunk at turn 0 last came back.
  uint64_t patient_until_ = 0;    // Until then, it takes a whole pool to make a scan.
};

}  // namespace kvdepot::cache
