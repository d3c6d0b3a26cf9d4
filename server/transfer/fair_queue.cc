#include "server/transfer/fair_queue.h"

#include <algorithm>

namespace kvdepot::transfer {
namespace {

constexpr uint64_t kLongestStarvation = 256 * kMiB;

}  // namespace

void FairQueue::Add(std::shared_ptr<Job> job) {
  Owner& owner = owners_[job->owner()];
  owner.served = std::max(owner.served, now_);
  owner.jobs.push_back(std::move(job));
}

std::shared_ptr<Job> FairQueue::Remove(const Job& job) {
  const auto owner = owners_.find(job.owner());
  std::list<std::shared_ptr<Job>>& jobs = owner->second.jobs;
  const auto place = std::ranges::find(jobs, &job, &std::shared_ptr<Job>::get);
  std::shared_ptr<Job> removed = std::move(*place);
  jobs.erase(place);
  if (jobs.empty()) owners_.erase(owner);
  return removed;
}

Job* FairQueue::OldestOf(const Owner& owner) {
  const auto oldest = std::ranges::find_if(owner.jobs, &Job::HasMore);
  return oldest == owner.jobs.end() ? nullptr : oldest->get();
}

Job* FairQueue::Next() const {
  const Owner* least = nullptr;
  for (const auto& [id, owner] : owners_) {
    if ((least == nullptr || owner.served < least->served) && OldestOf(owner) != nullptr) {
      least = &owner;
    }
  }
  if (least == nullptr) return nullptr;
  Job* next = OldestOf(*least);
  if (order_ == Order::kArrival || least->since_oldest >= kLongestStarvation) return next;
  for (const std::shared_ptr<Job>& job : least->jobs) {
    if (job->HasMore() && job->remaining_bytes() < next->remaining_bytes()) next = job.get();
  }
  return next;
}

void FairQueue::Charge(const Job& job, uint64_t cost) {
  Owner& owner = owners_.at(job.owner());
  now_ = std::max(now_, owner.served);
  owner.served += cost;
  owner.since_oldest = &job == OldestOf(owner) ? 0 : owner.since_oldest + cost;
}

}  // namespace kvdepot::transfer
