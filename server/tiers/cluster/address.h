#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "server/tiers/deadline_executor.h"

namespace kvdepot::tiers::cluster {

struct Address {
  // Reads HOST:PORT. An IPv6 host may stand in brackets.
  static absl::StatusOr<Address> Parse(std::string_view text);

  std::string ToString() const;

  std::string host;
  uint16_t port = 0;
};

// The same address with a numeric host, of IPv4 if there is one. Looks names up as an task.
absl::StatusOr<Address> Resolve(const Address& address, DeadlineExecutor& executor,
                                absl::Time deadline);

}  // namespace kvdepot::tiers::cluster
