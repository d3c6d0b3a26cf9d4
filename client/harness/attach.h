#pragma once

#include "common/status.h"
#include "kvdepot/client.h"

namespace kvdepot::harness {

// A client that is attached, with timeouts long enough for a loaded machine.
inline absl::StatusOr<std::unique_ptr<Client>> Attach(ClientOptions options, std::string socket) {
  options.socket = std::move(socket);
  options.lookup_timeout = std::chrono::seconds(30);
  KVD_ASSIGN_OR_RETURN(std::unique_ptr<Client> client, Client::Create(options));
  KVD_RETURN_IF_ERROR(client->WaitUntilAttached(std::chrono::seconds(60)));
  return client;
}

}  // namespace kvdepot::harness
