#pragma once

#include <poll.h>

#include <deque>
#include <optional>

#include "server/tiers/cluster/connection.h"
#include "server/tiers/cluster/servers.h"

namespace kvdepot::tiers::cluster {

struct Request {
  Command command;             // Its second word is its key, unless it names a node.
  uint64_t reply_bytes = 0;    // Expected, if it is many.
  std::shared_ptr<Node> node;  // If set, it goes there or nowhere.
};

// A request on its way.
struct Job {
  const Request* request = nullptr;
  uint16_t slot = 0;
  int hops = 0;
  bool asking = false;  // It follows a slot that is on the move.
};

// What to say of a server that does not know a command.
inline constexpr const char* kFixForUnknownCommand =
    "Sentinel is not supported, so give the address of a primary or of a cluster's nodes, with "
    "Valkey, or Redis 6.2 or later";

// Sends jobs to one node. It logs in first, and keeps only so much under way that neither side
// holds more than a few parts. Not thread-safe.
class Pipeline {
 public:
  using OnReply = absl::FunctionRef<absl::Status(const Job&, const Reply&)>;

  // `servers` must outlive it.
  Pipeline(std::shared_ptr<Node> node, Servers& servers)
      : node_(std::move(node)), servers_(servers) {}

  void Add(const Job& job);

  // Connects if need be, and sends what it can. After an error in either, call Close.
  absl::Status Send(absl::Time deadline);
  absl::Status Receive(OnReply on_reply);

  // Gives up the jobs that were sent, and returns the others.
  std::deque<Job> Close();

  const std::shared_ptr<Node>& node() const { return node_; }
  bool busy() const { return !waiting_.empty() || !sent_.empty(); }
  // What to wait for after Send.
  pollfd interest() const;
  absl::Time last_progress() const { return last_progress_; }

 private:
  // What a reply that is still to come will be for.
  struct Sent {
    enum Kind { kJob, kAsking, kLogin, kGreeting };

    Kind kind = kJob;
    Job job;
  };

  absl::Status Connect(absl::Time deadline);
  bool CanSendMore() const;
  absl::Status CheckGreeting(const Reply& reply);

  const std::shared_ptr<Node> node_;
  Servers& servers_;
  std::optional<Connection> connection_;
  bool greeted_ = false;
  std::deque<Job> waiting_;
  std::deque<Sent> sent_;
  uint64_t expected_bytes_ = 0;
  absl::Time last_progress_;
};

}  // namespace kvdepot::tiers::cluster
