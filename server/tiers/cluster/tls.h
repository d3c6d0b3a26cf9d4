// TLS over a socket that its owner reads and writes.

#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <string_view>

#include "server/tiers/options.h"

struct ssl_ctx_st;
struct ssl_st;

namespace kvdepot::tiers::cluster {

// Whom to trust, and what to show. Thread-safe.
using TlsContext = std::shared_ptr<ssl_ctx_st>;

// Reads the files. The result is null if TLS is off.
absl::StatusOr<TlsContext> MakeTlsContext(const TlsOptions& options);

// The client's end of one connection. No call waits.
class TlsStream {
 public:
  // The server's certificate must be for `host`, which is a name or an IP address.
  TlsStream(const TlsContext& context, const std::string& host);

  // Appends what is to be sent to `wire`. Returns how much of `text` that includes, which is
  // nothing during the handshake.
  absl::StatusOr<size_t> Encrypt(std::string_view text, std::string& wire);
  absl::Status Decrypt(std::string_view wire, absl::FunctionRef<void(std::string_view)> on_text);

  bool is_established() const;

 private:
  // For the result of a call that has not succeeded. Waiting for the server is no error.
  absl::Status ErrorOf(int result) const;

  std::string host_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
};

}  // namespace kvdepot::tiers::cluster
