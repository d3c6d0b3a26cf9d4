#include "server/tiers/cluster/address.h"

#include <absl/strings/numbers.h>
#include <netdb.h>

#include <array>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::tiers::cluster {
namespace {

absl::Status LookUp(std::string& host, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  int error = getaddrinfo(host.c_str(), nullptr, &hints, &list);
  std::array<char, NI_MAXHOST> numeric{};
  if (error == 0) {
    const addrinfo* best = list;
    while (best->ai_family != AF_INET && best->ai_next != nullptr) best = best->ai_next;
    error = getnameinfo(best->ai_addr, best->ai_addrlen, numeric.data(), numeric.size(), nullptr, 0,
                        NI_NUMERICHOST);
    freeaddrinfo(list);
  }
  if (error != 0) {
    return absl::UnavailableError(
        fmt::format("cannot look up its name: {}; check the address", gai_strerror(error)));
  }
  host = numeric.data();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  if (text.find_first_of("@/") != std::string_view::npos) {  // Not shown: it may hold a password.
    return InvalidArgument("an address is a URL; write it as HOST:PORT, and the password apart");
  }
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (colon == std::string_view::npos || colon == 0 ||
      !absl::SimpleAtoi(std::string(text.substr(colon + 1)), &port) || port == 0 || port > 65535) {
    return InvalidArgument("{} is not an address; write it like cache.example:6379", Quote(text));
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  return Address{std::string(host), static_cast<uint16_t>(port)};
}

std::string Address::ToString() const {
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return is_ipv6 ? fmt::format("[{}]:{}", host, port) : fmt::format("{}:{}", host, port);
}

absl::StatusOr<Address> Resolve(const Address& address, DeadlineExecutor& executor,
                                absl::Time deadline) {
  const auto resolved = std::make_shared<Address>(address);
  if (!LookUp(resolved->host, AI_NUMERICHOST).ok()) {
    KVD_RETURN_IF_ERROR(executor.Run([resolved] { return LookUp(resolved->host, 0); }, deadline));
  }
  return *resolved;
}

}  // namespace kvdepot::tiers::cluster
