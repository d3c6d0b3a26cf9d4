#include "server/depot/lower/backlog.h"

#include <algorithm>

namespace kvdepot::depot {

bool Backlog::Add(const cache::Event& event, Priority priority) {
  const ChunkId id{event.name_space, event.key};
  const auto [at, is_new] =
      chunks_.try_emplace(id, Chunk{event.parent, event.position, priority, event.salt});
  Chunk& chunk = at->second;
  if (is_new || priority < chunk.priority) {
    chunk.priority = priority;
    const auto end = ends_.find(ChunkId{event.name_space, event.parent});
    const bool extends = end != ends_.end() && end->second->priority <= priority;
    Run& run = extends ? *end->second : waiting_.at(priority).emplace_back(Run{priority});
    if (extends) ends_.erase(end);
    run.chunks.push_back(id);
    ends_[id] = &run;
    ++entries_;
  }
  if (priority == kFlush || std::ranges::count(chunk.spaces, event.space) > 0) return false;
  chunk.spaces.push_back(event.space);
  ++objects_;
  return true;
}

uint64_t Backlog::Trim() {
  constexpr size_t kMostEntries = size_t{1} << 18;
  const uint64_t before = objects_;
  for (const Priority priority : {kStored, kHit}) {
    for (std::list<Run>& runs = waiting_.at(priority); entries_ > kMostEntries && !runs.empty();
         runs.pop_front()) {
      while (const auto first = First(runs.front())) {
        if (first->second->priority < priority) {
          Pop(runs.front());  // A more urgent run has it too.
        } else {
          TakeFirst(runs.front());
        }
      }
    }
  }
  return before - objects_;
}

void Backlog::BeginFlush() {
  while (!started_.empty()) {
    std::list<Run>& runs = waiting_.at(started_.back().priority);
    runs.splice(runs.begin(), started_, std::prev(started_.end()));
  }
}

void Backlog::EndFlush() {
  absl::erase_if(chunks_, [](const auto& entry) { return entry.second.spaces.empty(); });
  chunks_.rehash(0);
}

std::list<Backlog::Run>& Backlog::Start(size_t width, bool newest_first) {
  started_.remove_if([](const Run& run) { return run.chunks.empty(); });
  for (std::list<Run>& runs : waiting_) {
    while (started_.size() < width && !runs.empty()) {
      const bool from_back = newest_first && runs.front().priority != kFlush;
      started_.splice(started_.end(), runs, from_back ? std::prev(runs.end()) : runs.begin());
    }
  }
  return started_;
}

std::optional<std::pair<ChunkId, const Backlog::Chunk*>> Backlog::First(Run& run) {
  for (; !run.chunks.empty(); Pop(run)) {
    if (const Chunk* const chunk = Find(run.chunks.front())) return {{run.chunks.front(), chunk}};
  }
  return std::nullopt;
}

Backlog::Chunk Backlog::TakeFirst(Run& run) {
  Chunk chunk = std::move(chunks_.extract(run.chunks.front()).mapped());
  objects_ -= chunk.spaces.size();
  Pop(run);
  return chunk;
}

void Backlog::PushFirst(Run& run, const ChunkId& id, const Chunk& chunk) {
  chunks_.try_emplace(id, chunk);
  run.chunks.push_front(id);
  run.renewing = std::max<size_t>(run.renewing, 1) + 1;
  ++entries_;
}

const Backlog::Chunk* Backlog::Find(const ChunkId& id) const {
  const auto found = chunks_.find(id);
  return found == chunks_.end() ? nullptr : &found->second;
}

bool Backlog::renewing() const {
  return std::ranges::any_of(started_, [](const Run& run) { return run.renewing > 0; });
}

void Backlog::Pop(Run& run) {
  const auto end = ends_.find(run.chunks.front());
  if (end != ends_.end() && end->second == &run) ends_.erase(end);
  run.chunks.pop_front();
  if (run.renewing > 0) run.renewing = std::min(run.renewing - 1, run.chunks.size());
  --entries_;
}

}  // namespace kvdepot::depot
