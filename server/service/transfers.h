// Starts a load or store from its message, and gives its result as a message.

#pragma once

#include "kvdepot/v1/cache.grpc.pb.h"
#include "server/depot/depot.h"
#include "server/service/messages.h"
#include "server/service/rpc_loop.h"

namespace kvdepot::service {

using LoadCall = UnaryCall<v1::LoadRequest, v1::LoadResponse>;
using StoreCall = UnaryCall<v1::StoreRequest, v1::StoreResponse>;

// Calls answer(StatusOr<response>) once, on any thread.
template <typename Message, typename Answer>
void StartTransfer(depot::Depot& depot, const Message& message, CancelFlag cancelled,
                   Answer answer) {
  auto request = Parse(message, std::move(cancelled));
  if (!request.ok()) return answer(request.status());
  depot.Start(*std::move(request), [answer](const auto& result) {
    if (!result.ok()) return answer(result.status());
    answer(ToMessage(*result));
  });
}

}  // namespace kvdepot::service
