#include "server/cache/event_feed.h"

namespace kvdepot::cache {

Event Event::Purged(const Space& space) {
  return {.name_space = space.name_space,
          .space = space.id,
          .shard = space.shard,
          .group = space.group};
}

Event Event::Of(Kind kind, const Object& object) {
  Event event = Purged(object.shelf().space);
  event.kind = kind;
  event.key = object.key();
  event.parent = object.parent();
  event.position = object.position();
  event.is_wanted = object.was_hit() || object.retained() || object.held();
  event.salt = object.provenance().salt;
  event.last_use = object.last_use();
  return event;
}

EventFeed::Reader::Reader(EventFeed& feed) : feed_(feed) {
  const absl::MutexLock lock(&feed_.mutex_);
  feed_.ring_.resize(kCapacity);
  next_ = feed_.added_;
  ++feed_.readers_;
}

EventFeed::Batch EventFeed::Reader::Next(size_t most, absl::Duration timeout) {
  const absl::MutexLock lock(&feed_.mutex_);
  feed_.mutex_.AwaitWithTimeout(absl::Condition(this, &Reader::HasNews), timeout);
  Batch batch{.lost = std::max(feed_.added_ - next_, kCapacity) - kCapacity};
  for (next_ += batch.lost; HasNews() && batch.events.size() < most; ++next_) {
    batch.events.push_back(feed_.ring_[next_ % kCapacity]);
  }
  return batch;
}

void EventFeed::Add(const Event& event) {
  if (readers_ == 0) return;
  const absl::MutexLock lock(&mutex_);
  ring_[added_++ % kCapacity] = event;
}

uint64_t EventFeed::added() const {
  const absl::MutexLock lock(&mutex_);
  return added_;
}

}  // namespace kvdepot::cache
