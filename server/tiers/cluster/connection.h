#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/tiers/cluster/address.h"
#include "server/tiers/cluster/tls.h"
#include "server/tiers/tier.h"

struct redisContext;

namespace kvdepot::tiers::cluster {

struct Command {
  std::vector<std::string> words;
  // If not 0, one more word follows, which `fill` writes straight into the output.
  uint64_t value_bytes = 0;
  std::function<void(std::span<std::byte>)> fill;
};

// Valid only while the function that receives it runs.
struct Reply {
  enum Kind { kNil, kText, kNumber, kError, kList };

  Kind kind = kNil;
  std::string_view text;
  int64_t number = 0;
  std::vector<std::string_view> items;  // The texts of a list, and of the lists in it.
};

// A socket to one server. No call waits, and after an error it is of no more use.
class Connection {
 public:
  // Requires a numeric host. Whether anyone is there shows later.
  static absl::StatusOr<Connection> Open(const Address& address, std::optional<TlsStream> tls);

  // Copies the command into the output.
  void Append(const Command& command);
  // Both do as much as the socket allows, and return whether any bytes moved.
  absl::StatusOr<bool> Send();
  absl::StatusOr<bool> Receive(absl::FunctionRef<absl::Status(const Reply&)> on_reply);

  int fd() const;
  size_t unsent_bytes() const { return output_.size() - sent_bytes_; }
  // Whether Send would move bytes if the socket had room.
  bool has_output() const;

 private:
  explicit Connection(redisContext* context);

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  std::string output_;
  size_t sent_bytes_ = 0;  // With TLS: how many have been encrypted.
  std::optional<TlsStream> tls_;
  std::string encrypted_output_;
};

}  // namespace kvdepot::tiers::cluster
