// Telling a frozen daemon from one that is at work on a slow call.

#pragma once

#include "client/cpp/connection.h"

namespace kvdepot::client {

// A frozen daemon should cost one timeout, not one for each call. After this, calls on the link
// fail at once, until the daemon has answered an empty lookup.
void MarkStalled(Calls& calls, const std::shared_ptr<Link>& link);

// Sends the daemon empty lookups while the call is pending. If the daemon is silent for `timeout`,
// this marks the link as stalled and cancels the call.
void Watch(Calls& calls, const std::shared_ptr<Link>& link, std::weak_ptr<grpc::ClientContext> call,
           std::chrono::milliseconds timeout);

}  // namespace kvdepot::client
