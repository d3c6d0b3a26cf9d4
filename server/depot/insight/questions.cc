// The part of Depot that answers an operator's questions about the traffic.

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "server/depot/depot.h"

namespace kvdepot::depot {

absl::StatusOr<std::vector<Observer::Record>> Depot::FindLookups(const std::string& request_id,
                                                                 const std::string& tenant) {
  if (request_id.empty()) return InvalidArgument("the request's id is empty");
  std::vector<Observer::Record> found;
  {
    const absl::MutexLock lock(&mutex_);
    found.assign(observer_.recent().begin(), observer_.recent().end());
  }
  std::erase_if(found, [&](const Observer::Record& lookup) {
    return !tenant.empty() && lookup->profile->tenant != tenant;
  });
  const size_t remembered = found.size();
  const std::string wanted = request_id.substr(0, LookupRecord::kLongestRequestId);
  const auto is_exact = [&](const Observer::Record& lookup) {
    return lookup->request_id == wanted;
  };
  const bool has_exact = std::ranges::any_of(found, is_exact);
  std::erase_if(found, [&](const Observer::Record& lookup) {
    return has_exact ? !is_exact(lookup) : lookup->request_id.find(wanted) == std::string::npos;
  });

  if (found.empty()) {
    return absl::NotFoundError(fmt::format(
        "no request among the last {} lookups has {} in its id. It may be older, or shorter than a "
        "chunk, or its engine may not be attached here; see `kvdepot workers`",
        remembered, Quote(request_id)));
  }
  const auto is_of_another = [&](const Observer::Record& lookup) {
    return lookup->profile->tenant != found.front()->profile->tenant;
  };
  if (std::ranges::none_of(found, is_of_another)) return found;
  return InvalidArgument("several tenants have {} in a request's id; name one with --tenant",
                         Quote(request_id));
}

absl::StatusOr<Selection> Depot::PromptOf(const std::string& request_id, const std::string& tenant,
                                          uint64_t tokens) {
  KVD_ASSIGN_OR_RETURN(std::vector<Observer::Record> lookups, FindLookups(request_id, tenant));
  std::erase_if(lookups, [](const Observer::Record& lookup) { return lookup->second_try; });
  if (lookups.empty() || std::ranges::any_of(lookups, [&](const Observer::Record& lookup) {
        return lookup->request_id != lookups.front()->request_id;
      })) {
    return InvalidArgument("{} does not name one request; `kvdepot explain` shows their whole ids",
                           Quote(request_id));
  }
  const LookupRecord& lookup = *lookups.back();
  const Profile& profile = *lookup.profile;
  std::vector<Key> keys = cache_.PrefixOf(profile.name_space, lookup.last_key);
  const size_t chunks = size_t{lookup.first_chunk} + lookup.chunks;
  if (keys.size() < chunks) {
    return absl::FailedPreconditionError(
        "the host pool does not have the whole prompt of that request; send it again, wait for "
        "its answer, and then pin it");
  }
  if (tokens > 0) keys.resize(std::min<size_t>(keys.size(), tokens / profile.chunk_tokens));
  if (keys.empty()) {
    return InvalidArgument("that is less than a chunk, which has {} tokens", profile.chunk_tokens);
  }
  return Selection{.namespaces = {{{profile.name_space, TenantId(profile.tenant)}}},
                   .prompt = {{keys.begin(), keys.end()}}};
}

absl::StatusOr<replay::Curve> Depot::Size(const std::function<bool()>& is_wanted) {
  if (sizing_.test_and_set()) {
    return absl::AbortedError("another sizing is under way; try again in a few seconds");
  }
  const absl::Cleanup end = [this] { sizing_.clear(); };
  replay::Simulation simulation{.policy = options_.eviction, .may_decline = tiers_.empty()};
  {
    const absl::MutexLock lock(&mutex_);
    simulation.blocks = observer_.sample().Snapshot();
    simulation.unit_bytes = observer_.sample().unit_bytes();
  }
  const uint64_t pool = pool_bytes();
  const std::array sizes = {pool / 4, pool / 2, pool, 2 * pool, 4 * pool, 8 * pool};
  return replay::Simulate(simulation, sizes, [&] { return !closed_ && is_wanted(); });
}

std::shared_ptr<RequestFeed> Depot::OpenRequestFeed() {
  const absl::MutexLock lock(&mutex_);
  return observer_.OpenFeed();
}

}  // namespace kvdepot::depot
