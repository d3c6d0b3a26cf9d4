#pragma once

#include <list>
#include <map>
#include <memory>

#include "server/transfer/job.h"

namespace kvdepot::transfer {

// The order of one owner's jobs.
enum class Order {
  kArrival,
  kShortestFirst,  // But the oldest is never starved.
};

// Chooses whose piece is copied next, by fair queueing: the owner that has been given the fewest
// bytes since it came goes first. Not thread-safe.
class FairQueue {
 public:
  explicit FairQueue(Order order) : order_(order) {}

  bool empty() const { return owners_.empty(); }
  void Add(std::shared_ptr<Job> job);
  std::shared_ptr<Job> Remove(const Job& job);

  // Null if no job has more.
  Job* Next() const;
  // Counts a piece of the job that Next gave.
  void Charge(const Job& job, uint64_t cost);

 private:
  struct Owner {
    std::list<std::shared_ptr<Job>> jobs;  // In the order of arrival; never empty.
    uint64_t served = 0;                   // On the scale of `now_`.
    uint64_t since_oldest = 0;             // What its other jobs have had since its oldest had any.
  };

  static Job* OldestOf(const Owner& owner);

  const Order order_;
  std::map<uint64_t, Owner> owners_;
  uint64_t now_ = 0;  // What the latest owner to go had been served before.
};

}  // namespace kvdepot::transfer
