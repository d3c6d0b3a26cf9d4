#pragma once

#include <absl/container/node_hash_map.h>

#include "server/tiers/cluster/pipeline.h"
#include "server/tiers/cluster/servers.h"

namespace kvdepot::tiers::cluster {

// One caller's connections to the servers. Not thread-safe.
class Session {
 public:
  struct Answer {
    size_t request = 0;
    Reply reply;  // No error, unless the key holds something other than a string.
    const std::shared_ptr<Node>& node;
  };
  using OnAnswer = absl::FunctionRef<void(const Answer&)>;
  using Words = std::vector<std::string>;

  explicit Session(Servers& servers) : servers_(servers) {}

  // Sends all requests, to all their nodes at once, and follows redirections. Answers come in any
  // order. Fails if any is missing: as aborted if a server refused a command, though it is up.
  // No request is carried out twice.
  absl::Status Run(std::span<const Request> requests, OnAnswer on_answer, absl::Time deadline);
  // The same for one request. Returns the texts of its reply, or one empty text if it has none.
  absl::StatusOr<Words> Ask(const Request& request, absl::Time deadline);

 private:
  struct Batch {
    std::span<const Request> requests;
    OnAnswer on_answer;
    absl::Time deadline;
    std::deque<std::pair<Job, std::shared_ptr<Node>>> to_route;  // With the node, if it is known.
    size_t answers = 0;
    absl::Status refusal;
    absl::Status fault;
  };

  void Route(Batch& batch);
  // Waits once for the sockets. Returns false if there is nothing more to do.
  bool Step(Batch& batch);
  absl::Status Handle(Batch& batch, const Pipeline& pipeline, const Job& job, const Reply& reply);
  absl::Status Redirect(Batch& batch, const Pipeline& pipeline, Job job, std::string_view error);
  void Fail(Batch& batch, Pipeline& pipeline, const absl::Status& cause);
  void GiveUp(Batch& batch);

  absl::Duration timeout() const { return absl::FromChrono(servers_.options.timeout); }
  absl::Status Silent() const;

  Servers& servers_;
  absl::node_hash_map<const Node*, Pipeline> pipelines_;
};

}  // namespace kvdepot::tiers::cluster
