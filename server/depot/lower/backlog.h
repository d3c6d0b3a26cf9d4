#pragma once

#include <absl/container/flat_hash_map.h>

#include <list>
#include <optional>
#include <vector>

#include "server/cache/event_feed.h"

namespace kvdepot::depot {

// One chunk of a prompt, in all ranks and groups.
struct ChunkId {
  bool operator==(const ChunkId&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const ChunkId& id) {
    return H::combine(std::move(state), id.name_space, id.key);
  }

  Key name_space{};
  Key key{};
};

// The chunks that wait for a tier, in runs of consecutive chunks of one prompt. A run that has been
// started is finished before another takes its place. Not thread-safe.
//
// Invariant: each waiting chunk is in at least one run. A run may also name chunks that have gone.
class Backlog {
 public:
  enum Priority : uint8_t { kFlush, kHit, kStored };  // In this order. kHit includes retained.

  struct Chunk {
    Key parent{};
    uint32_t position = 0;
    Priority priority = kStored;
    uint32_t salt = 0;
    std::vector<Key> spaces;  // Of the objects that were offered.
  };
  struct Run {
    Priority priority = kStored;
    std::list<ChunkId> chunks;
    size_t renewing = 0;  // The chunks that were pushed in front, and the one behind them.
  };

  // A flush adds the chunk, and offers no object. Returns whether an object is newly offered.
  bool Add(const cache::Event& event, Priority priority);
  // Drops the oldest runs of the lowest priority while there are too many chunks. Returns how many
  // offered objects went with them.
  uint64_t Trim();
  // Puts the started runs back, so that a flush goes ahead of them.
  void BeginFlush();
  // Forgets the chunks that only the flush had added.
  void EndFlush();

  // The started runs: `width` of them, if there are so many. Some may turn out empty.
  std::list<Run>& Start(size_t width, bool newest_first);
  // The run's first waiting chunk.
  std::optional<std::pair<ChunkId, const Chunk*>> First(Run& run);
  // Takes that chunk out.
  Chunk TakeFirst(Run& run);
  // Puts a chunk before that one, such as its parent. It need not be waiting.
  void PushFirst(Run& run, const ChunkId& id, const Chunk& chunk);
  // Null if it is not waiting.
  const Chunk* Find(const ChunkId& id) const;

  bool empty() const { return entries_ == 0; }
  bool renewing() const;
  uint64_t objects() const { return objects_; }

 private:
  void Pop(Run& run);

  absl::flat_hash_map<ChunkId, Chunk> chunks_;
  std::array<std::list<Run>, 3> waiting_;  // By priority, the oldest first.
  std::list<Run> started_;
  absl::flat_hash_map<ChunkId, Run*> ends_;  // The runs that can grow, by their last chunk.
  size_t entries_ = 0;                       // Of all runs.
  uint64_t objects_ = 0;
};

}  // namespace kvdepot::depot
