#pragma once

#include <absl/functional/function_ref.h>

#include <memory>
#include <string>
#include <vector>

#include "server/tiers/cluster/address.h"
#include "server/tiers/tier.h"

struct redisContext;

namespace kvdepot::tiers::cluster {

struct Command {
  std::vector<std::string> words;
  // If set, the last word goes on with these bytes of the record's memory.
  const Record* record = nullptr;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// Valid only while the function that receives it runs.
struct Reply {
  enum Kind { kNil, kText, kNumber, kError };

  Kind kind = kNil;
  std::string_view text;
  int64_t number = 0;
};

// A socket to one server. No call waits, and after an error it is of no more use.
class Connection {
 public:
  // Requires a numeric host. Whether anyone is there shows later.
  static absl::StatusOr<Connection> Open(const Address& address);

  // Copies the command into the output.
  void Append(const Command& command);
  // Both do as much as the socket allows, and return whether any bytes moved.
  absl::StatusOr<bool> Send();
  absl::StatusOr<bool> Receive(absl::FunctionRef<absl::Status(const Reply&)> on_reply);

  int fd() const;
  size_t unsent_bytes() const { return output_.size() - sent_bytes_; }

 private:
  explicit Connection(redisContext* context);

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::string output_;
  size_t sent_bytes_ = 0;
};

}  // namespace kvdepot::tiers::cluster
