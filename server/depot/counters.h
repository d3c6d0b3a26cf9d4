#pragma once

#include <absl/container/btree_set.h>
#include <absl/synchronization/mutex.h>
#include <prometheus/histogram.h>

#include <atomic>
#include <chrono>
#include <cstdint>

#include "server/depot/recent_warnings.h"

namespace kvdepot::depot {

// How long calls of one kind have taken. Thread-safe.
class Latency {
 public:
  void ObserveSince(std::chrono::steady_clock::time_point start) {
    seconds_.Observe(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  prometheus::ClientMetric Collect() const { return seconds_.Collect(); }

 private:
  prometheus::Histogram seconds_{
      {25e-6, 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10}};
};

// The stores that have not ended, so that a flush can wait for those that came before it.
// Thread-safe.
class PendingStores {
 public:
  // Returns the store's number.
  uint64_t Add() {
    const absl::MutexLock lock(&mutex_);
    pending_.insert(pending_.end(), added_);
    return added_++;
  }
  void Remove(uint64_t number) {
    const absl::MutexLock lock(&mutex_);
    pending_.erase(number);
  }

  uint64_t added() const {
    const absl::MutexLock lock(&mutex_);
    return added_;
  }
  uint64_t CountBelow(uint64_t number) const {
    const absl::MutexLock lock(&mutex_);
    return std::distance(pending_.begin(), pending_.lower_bound(number));
  }

 private:
  mutable absl::Mutex mutex_;
  uint64_t added_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::btree_set<uint64_t> pending_ ABSL_GUARDED_BY(mutex_);
};

// The transfers that have been accepted and have not ended. Thread-safe.
struct PendingTransfers {
  struct Count {
    std::atomic<uint64_t> transfers = 0;
    std::atomic<uint64_t> addresses = 0;  // See Operation::CountAddresses.
  };

  uint64_t total() const { return loads.transfers + stores.transfers; }

  Count loads;
  Count stores;
};

// proto/kvdepot/v1/admin.proto explains each.
struct Counters {
  std::atomic<uint64_t> mapped_bytes = 0;
  PendingTransfers pending;
  PendingStores pending_stores;

  std::atomic<uint64_t> loaded_bytes = 0;
  std::atomic<uint64_t> stored_bytes = 0;
  std::atomic<uint64_t> failed_transfers = 0;
  std::atomic<uint64_t> shed_objects = 0;
  RecentWarnings warnings;

  Latency lookups;
  // Of those that succeeded, from their ordering points on.
  Latency loads;
  Latency stores;
};

}  // namespace kvdepot::depot
