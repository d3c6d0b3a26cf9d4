#include "server/service/admin_streams.h"

#include <absl/time/clock.h>

#include "common/hash.h"
#include "server/cache/sweep.h"

namespace kvdepot::service {
namespace {

constexpr size_t kEventsInAMessage = 4096;

v1::WatchEventsResponse ToMessage(const cache::EventFeed::Batch& batch) {
  constexpr std::array kKinds = {v1::Event::KIND_STORED, v1::Event::KIND_EVICTED,
                                 v1::Event::KIND_PURGED};
  v1::WatchEventsResponse response;
  response.set_lost_events(batch.lost);
  for (const cache::Event& event : batch.events) {
    v1::Event& message = *response.add_events();
    message.set_kind(kKinds.at(static_cast<size_t>(event.kind)));
    message.set_namespace_id(HexOf(event.name_space));
    message.set_shard(event.shard);
    message.set_transfer_group(event.group);
    if (event.kind != cache::Event::Kind::kPurged) message.set_key(std::string(BytesOf(event.key)));
    if (event.position > 0) message.set_parent_key(std::string(BytesOf(event.parent)));
    message.set_position(event.position);
  }
  return response;
}

}  // namespace

bool ProgressWriter::operator()(const depot::Milestone& milestone) {
  latest_.set_objects(milestone.objects);
  latest_.set_bytes(milestone.bytes);
  latest_.set_total_objects(milestone.total_objects);
  latest_.set_waiting_for(milestone.waiting_for);
  latest_.clear_left_out();
  for (const depot::Milestone::LeftOut& some : milestone.left_out) {
    v1::LeftOut& message = *latest_.add_left_out();
    message.set_tier(some.tier);
    message.set_reason(some.reason);
    message.set_objects(some.objects);
    message.set_earlier(some.earlier);
  }
  latest_.clear_tiers();
  for (const depot::Milestone::InTier& found : milestone.tiers) {
    v1::TierObjects& message = *latest_.add_tiers();
    message.set_tier(found.tier);
    message.set_objects(found.objects);
    message.set_bytes(found.bytes);
  }
  latest_.set_erased(milestone.erased);
  if (const cache::Clock::time_point now = cache::Clock::now(); now >= next_write_) {
    next_write_ = now + kPeriod;
    stream_.Write(latest_);
  }
  return !context_.IsCancelled();
}

void StreamEvents(depot::Depot& depot, const v1::WatchEventsRequest& request,
                  const grpc::ServerContext& context,
                  grpc::ServerWriter<v1::WatchEventsResponse>& stream) {
  // It starts before the listing, so what changes meanwhile is put right afterwards.
  cache::EventFeed::Reader reader(depot.cache().events());
  if (!stream.Write({})) return;
  if (request.include_cached()) {
    cache::Sweep cached(
        depot.cache(), [](const cache::Space& /*space*/) { return true; },
        cache::Sweep::Action::kList);
    while (!cached.done()) {
      const cache::EventFeed::Batch batch{.events = cached.Step()};
      if (!batch.events.empty() && !stream.Write(ToMessage(batch))) return;
    }
  }
  while (!context.IsCancelled()) {
    const cache::EventFeed::Batch batch = reader.Next(kEventsInAMessage, absl::Milliseconds(250));
    if (!batch.events.empty() && !stream.Write(ToMessage(batch))) return;
    // Lets events gather, so that a store does not wake this thread for each object.
    if (batch.events.size() < kEventsInAMessage) absl::SleepFor(absl::Milliseconds(2));
  }
}

void StreamRequests(depot::Depot& depot, const grpc::ServerContext& context,
                    grpc::ServerWriter<v1::WatchRequestsResponse>& stream) {
  const std::shared_ptr<depot::RequestFeed> feed = depot.OpenRequestFeed();
  const absl::Time start = absl::Now();
  const Key secret = RandomKey();
  Hasher hasher;
  if (!stream.Write({})) return;
  for (; !context.IsCancelled(); absl::SleepFor(absl::Milliseconds(20))) {
    const depot::RequestFeed::Batch batch = feed->Take();
    v1::WatchRequestsResponse response;
    response.set_lost_requests(batch.lost);
    for (const auto& [time, profile, keys] : batch.requests) {
      v1::WatchRequestsResponse::Request& request = *response.add_requests();
      request.set_time_ms(std::max<int64_t>(absl::ToInt64Milliseconds(time - start), 0));
      request.set_namespace_id(HexOf(profile->name_space));
      request.set_chunk_tokens(profile->chunk_tokens);
      for (const Key& key : keys) {
        const Key digest = hasher.Add(secret).Add(profile->spaces.front().id).Add(key).Finish();
        request.add_chunk_ids(std::bit_cast<std::array<uint64_t, 2>>(digest).front() >> 11);
      }
    }
    if (batch.lost + batch.requests.size() > 0 && !stream.Write(response)) return;
  }
}

}  // namespace kvdepot::service
