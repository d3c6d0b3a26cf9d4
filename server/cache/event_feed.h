#pragma once

#include <absl/synchronization/mutex.h>

#include <atomic>
#include <vector>

#include "server/cache/object.h"

namespace kvdepot::cache {

// A change in what the cache holds.
struct Event {
  enum class Kind : uint8_t { kStored, kEvicted, kPurged };

  static Event Purged(const Space& space);
  static Event Of(Kind kind, const Object& object);

  Kind kind = Kind::kPurged;
  Key name_space{};
  Key space{};
  uint32_t shard = 0;
  uint32_t group = 0;
  // A purge takes a whole space, and has none of these.
  Key key{};
  Key parent{};
  uint32_t position = 0;
  bool is_wanted = false;  // It has been hit, is pinned, or a hint retains it.
  Time last_use = 0;
  uint32_t salt = 0;
};

// The latest events, in a ring. Adding one never waits for a reader: one that falls behind loses
// the oldest, and is told how many. Thread-safe.
class EventFeed {
 public:
  static constexpr size_t kCapacity = 65536;

  struct Batch {
    uint64_t lost = 0;  // Just before these.
    std::vector<Event> events;
  };

  // Gets the events from its construction on. The feed must outlive it. Not thread-safe.
  class Reader {
   public:
    explicit Reader(EventFeed& feed);
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader() { --feed_.readers_; }

    // The batch is empty if nothing has come in time.
    Batch Next(size_t most, absl::Duration timeout);
    // The feed's `added()` as of the last event that it has got or lost.
    uint64_t position() const { return next_; }

   private:
    bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(feed_.mutex_) { return next_ < feed_.added_; }

    EventFeed& feed_;
    uint64_t next_ = 0;
  };

  void Add(const Event& event);
  void Add(Event::Kind kind, const Object& object) {
    if (readers_ > 0) Add(Event::Of(kind, object));
  }
  uint64_t added() const;

 private:
  std::atomic<size_t> readers_ = 0;

  mutable absl::Mutex mutex_;
  std::vector<Event> ring_ ABSL_GUARDED_BY(mutex_);  // Empty until the first reader comes.
  uint64_t added_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::cache
