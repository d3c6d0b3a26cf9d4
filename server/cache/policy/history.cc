#include "server/cache/policy/history.h"

#include <cmath>

namespace kvdepot::cache {
namespace {

// On a request's new chunks. A later prompt that leaves them halfway is still recognised.
constexpr size_t kNewMarks = 4;
constexpr double kAveragedGaps = 4096;
// After an idle night, every mark is due for many bins. That work is spread over the next requests.
constexpr size_t kMostStepsAtOnce = 16384;

}  // namespace

class History::Marker {
 public:
  Marker(std::span<const Key> keys, Time now) : keys_(keys), now_(now) {}

  // The chunks that it has marked.
  size_t done() const { return traits_.size(); }

  void MarkUpTo(size_t end, size_t turn, Traits traits) {
    marks_.push_back({.key = keys_[end - 1],
                      .time = now_,
                      .group = {static_cast<uint32_t>(end - done()), traits},
                      .turn = static_cast<uint16_t>(std::min<size_t>(turn, UINT16_MAX)),
                      .ends_prompt = end == keys_.size()});
    traits_.resize(end, traits);
  }

  // Marks the rest as new, adds the marks, and returns the traits of each chunk.
  std::vector<Traits> Finish(size_t turn, Traits traits, History& history) {
    const size_t first = done();
    for (size_t part = 1; part <= kNewMarks; ++part) {
      const size_t end = first + (keys_.size() - first) * part / kNewMarks;
      if (end > done()) MarkUpTo(end, turn, traits);
    }
    // LRU drops a prompt's tail before its head.
    std::ranges::reverse(marks_);
    for (const Mark& mark : marks_) history.Add(mark);
    return std::move(traits_);
  }

 private:
  const std::span<const Key> keys_;
  const Time now_;
  std::vector<Mark> marks_;
  std::vector<Traits> traits_;
};

History::Request History::OnRequest(std::span<const Key> keys, const Policy::Found& found,
                                    Time now) {
  held_ = found.held;
  Age(now);
  model_.CountRequest(keys.size(), now);
  std::vector<Match> matches;
  for (size_t chunk = 0; chunk < keys.size(); ++chunk) {
    if (const Entry* const entry = entries_.Find(keys[chunk])) {
      matches.push_back({chunk + 1, entry->number});
    }
  }
  CompareWithLru(matches, found);

  const size_t known = matches.empty() ? 0 : matches.back().end;
  const size_t new_chunks = keys.size() - std::max(known, found.hit);
  size_t turn = 0;
  double gap = 1;
  if (const std::optional<Turn> last = TurnBefore(matches, found.session)) {
    turn = last->number + 1;
    gaps_ = std::min(gaps_ + 1, kAveragedGaps);
    usual_log_gap_ += std::log(Relative(now - last->time)) / gaps_;
    gap = Relative(now - last->time);
  }
  if (found.session != 0) sessions_.Put(found.session, {turn, now});
  const Traits own = TraitsOf(turn, new_chunks, gap);

  Request request;
  Marker marker(keys, now);
  for (const auto& [end, number] : matches) {
    const Mark mark = At(number);
    model_.CountReuse(mark.group);
    End(number, now);
    request.has_first_reuse |= mark.turn == 0;
    const size_t uses = mark.turn + 1;
    if (uses > turn) {
      // What others use too does not share the fate of this request's new chunks.
      marker.MarkUpTo(end, uses, TraitsOf(uses, 0, Relative(now - mark.time)));
    } else if (2 * (end - marker.done()) > keys.size() - end) {
      // A long conversation keeps only some of its marks, and most of those near its end.
      marker.MarkUpTo(end, uses, own);
    }
  }
  if (found.hit > known) {
    request.has_first_reuse |= turn == 0;
    marker.MarkUpTo(found.hit, std::max<size_t>(turn, 1), turn > 0 ? own : TraitsOf(1, 0, 1));
  }
  request.traits = marker.Finish(turn, own, *this);
  return request;
}

// A prompt that goes on where another ended is its next turn. One that branches off starts anew,
// unless the engine says that it belongs to a conversation.
std::optional<History::Turn> History::TurnBefore(std::span<const Match> matches, uint64_t session) {
  if (!matches.empty() && At(matches.back().number).ends_prompt) {
    return Turn{At(matches.back().number).turn, At(matches.back().number).time};
  }
  const Turn* const last = session != 0 ? sessions_.Find(session) : nullptr;
  return last != nullptr ? std::optional(*last) : std::nullopt;
}

Traits History::OnNewPrompt(std::span<const Key> keys, Time now) {
  Age(now);
  model_.CountRequest(keys.size(), now);
  return Marker(keys, now).Finish(0, TraitsOf(0, keys.size(), 1), *this).back();
}

void History::Age(Time now) {
  size_t steps = 0;
  for (; marks_.size() > std::max(kLeastMarks, held_) && steps < kMostStepsAtOnce; ++steps) {
    End(first_, now);
    marks_.pop_front();
    ++first_;
    first_in_lru_ = std::max(first_in_lru_, first_);
  }
  next_to_enter_[0] = end();
  for (size_t bin = 1; bin < ReuseModel::kBins; ++bin) {
    Number& next = next_to_enter_[bin];
    for (next = std::max(next, first_); next < next_to_enter_[bin - 1]; ++next) {
      Mark& mark = At(next);
      const Time entry = mark.time + ReuseModel::StartOf(bin);
      if (entry > now || ++steps > kMostStepsAtOnce) break;
      model_.Leave(mark.group, entry);
      mark.group.bin = bin;
      model_.Enter(mark.group, entry);
    }
  }
}

void History::CompareWithLru(std::span<const Match> matches, const Policy::Found& found) {
  while (lru_chunks_ > found.held) lru_chunks_ -= At(first_in_lru_++).group.chunks;
  while (first_in_lru_ > first_ && lru_chunks_ + At(first_in_lru_ - 1).group.chunks <= found.held) {
    lru_chunks_ += At(--first_in_lru_).group.chunks;
  }
  size_t lru_hit = 0;
  for (const auto& [end, number] : matches) {
    if (number >= first_in_lru_) {
      lru_hit = end;
    } else if (number + 1 == first_in_lru_) {  // LRU would hold a part of this one.
      lru_hit = std::min<size_t>(end, lru_hit + found.held - lru_chunks_);
    }
  }
  const size_t reused = matches.empty() ? 0 : matches.back().end;
  for (Comparison* const sums : {&recently_, &for_long_}) {
    sums->reused = sums->fade * sums->reused + reused;
    sums->hits = sums->fade * sums->hits + std::min(found.host_hit, reused);
    sums->lru_hits = sums->fade * sums->lru_hits + lru_hit;
  }
}

double History::Relative(Time gap) const {
  return static_cast<double>(gap + 1) / std::exp(usual_log_gap_);
}

void History::Add(const Mark& mark) {
  if (const Entry* const repeated = entries_.Find(mark.key)) End(repeated->number, mark.time);
  entries_.Insert(std::make_unique<Entry>(Entry{mark.key, end()}));
  marks_.push_back(mark);
  model_.Enter(mark.group, mark.time);
  lru_chunks_ += mark.group.chunks;
}

void History::End(Number number, Time now) {
  Mark& mark = At(number);
  if (mark.group.chunks == 0) return;
  entries_.Extract(*entries_.Find(mark.key));
  model_.Leave(mark.group, now);
  if (number >= first_in_lru_) lru_chunks_ -= mark.group.chunks;
  mark.group.chunks = 0;
}

}  // namespace kvdepot::cache
