#pragma once

#include <deque>
#include <optional>

#include "server/cache/object_table.h"
#include "server/cache/policy/recent_map.h"
#include "server/cache/policy/reuse_model.h"

namespace kvdepot::cache {

// Follows one scope's prompts from request to request, also after they were evicted, and feeds a
// ReuseModel. A key names all that came before it, so a few marks stand for a whole prompt.
//
// The marks are in order of use, which is the order of LRU. So it also knows what LRU would have
// hit in the same room. Not thread-safe.
class History {
 public:
  // It keeps so many marks, or one for each chunk that the scope holds if that is more.
  static constexpr size_t kLeastMarks = 65536;

  struct Request {
    std::vector<Traits> traits;    // Of each chunk.
    bool has_first_reuse = false;  // Some chunk is used for the second time.
  };

  // The chunks that came back, those that hit, and those that LRU would have hit.
  struct Comparison {
    double gain() const { return (hits - lru_hits) / (lru_hits + 1); }
    double possible_gain() const { return (reused - lru_hits) / (lru_hits + 1); }

    double fade;
    double reused = 0;
    double hits = 0;
    double lru_hits = 0;
  };

  Request OnRequest(std::span<const Key> keys, const Policy::Found& found, Time now);
  // For chunks that are stored though no lookup has named them.
  Traits OnNewPrompt(std::span<const Key> keys, Time now);

  bool HasMark(const Key& key) const { return entries_.Find(key) != nullptr; }
  size_t marks() const { return marks_.size(); }
  const ReuseModel& model() const { return model_; }
  // Over the last few hundred requests, and the last few thousand.
  const Comparison& recently() const { return recently_; }
  const Comparison& for_long() const { return for_long_; }

 private:
  using Number = uint64_t;  // Of a mark, in the order in which they were made.

  // It stands for the chunks since the mark before it in its prompt.
  struct Mark {
    Key key;
    Time time;
    ReuseModel::Group group;  // No chunks once it has ended.
    uint16_t turn;
    bool ends_prompt;
  };
  // Finds a mark that has not ended.
  struct Entry {
    const Key& key() const { return its_key; }

    Key its_key;
    Number number;
  };
  // The marks that one request makes, from the start of its prompt.
  class Marker;
  struct Match {
    size_t end;  // In chunks of the prompt.
    Number number;
  };

  struct Turn {
    size_t number;
    Time time;
  };

  Mark& At(Number number) { return marks_[number - first_]; }
  Number end() const { return first_ + marks_.size(); }

  // Moves the marks on to the bins of their ages, and forgets the oldest ones.
  void Age(Time now);
  // The request that this one follows in its conversation.
  std::optional<Turn> TurnBefore(std::span<const Match> matches, uint64_t session);
  void CompareWithLru(std::span<const Match> matches, const Policy::Found& found);
  // Returns the gap divided by the usual one.
  double Relative(Time gap) const;
  void Add(const Mark& mark);
  void End(Number number, Time now);

  ReuseModel model_;
  std::deque<Mark> marks_;
  Number first_ = 0;
  ObjectTable<Entry> entries_;
  std::array<Number, ReuseModel::kBins> next_to_enter_{};  // For each bin.

  RecentMap<Turn> sessions_;  // The last turn of each.
  size_t held_ = 0;
  double usual_log_gap_ = 0;
  double gaps_ = 0;

  Number first_in_lru_ = 0;  // LRU would hold all the chunks from this mark on,
  uint64_t lru_chunks_ = 0;  // which are so many.
  Comparison recently_{.fade = 1 - 1.0 / 512};
  Comparison for_long_{.fade = 1 - 1.0 / 8192};
};

}  // namespace kvdepot::cache
