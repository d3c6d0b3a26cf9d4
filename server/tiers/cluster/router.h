#pragma once

#include <absl/container/flat_hash_map.h>

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "server/tiers/backoff.h"
#include "server/tiers/cluster/address.h"

namespace kvdepot::tiers::cluster {

inline constexpr size_t kSlots = 16384;

// As the cluster specification defines it.
uint16_t SlotOf(std::string_view key);

// One server, as all connections to it know it. Thread-safe.
struct Node {
  explicit Node(Address where) : address(std::move(where)) {}

  const Address address;
  Backoff backoff;
  std::atomic<bool> answers = false;  // It did when it was last tried.
  // How long calls have waited for it in vain since it last answered. They add up, so that calls
  // with short deadlines also find out that it is down.
  std::atomic<int64_t> silent_nanoseconds = 0;
};

// Chooses the server for a key. It needs no map of the cluster: a key without a known owner goes to
// any server that is up, which has it or says who does, and whoever has it is remembered. So a lone
// server is a cluster that never redirects, and a failover is one more redirection. Thread-safe.
class Router {
 public:
  explicit Router(std::span<const Address> seeds);

  // Fails with the last fault while all servers are backing off.
  absl::StatusOr<std::shared_ptr<Node>> Route(uint16_t slot) const;

  std::shared_ptr<Node> NodeAt(const Address& address);
  void Assign(uint16_t slot, std::shared_ptr<Node> owner);

  // Starts the node's back-off, and forgets its slots. Returns false if that was already done.
  bool Fail(Node& node, const absl::Status& fault);
  absl::Status last_fault() const;

  size_t answering_nodes() const;
  const std::vector<std::shared_ptr<Node>>& seeds() const { return seeds_; }

 private:
  std::vector<std::shared_ptr<Node>> seeds_;  // Set by the constructor.

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Node>> nodes_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Node>> owners_ ABSL_GUARDED_BY(mutex_){kSlots};
  absl::Status last_fault_ ABSL_GUARDED_BY(mutex_) = absl::UnavailableError("no server is up");
};

}  // namespace kvdepot::tiers::cluster
