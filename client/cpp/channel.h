#pragma once

#include <grpcpp/create_channel.h>

#include <memory>
#include <string>

#include "common/sockets.h"

namespace kvdepot::client {

// For a channel with a connection of its own, so that it does not inherit another's back-off.
inline grpc::ChannelArguments ChannelArguments() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // These cost time in every call, and do nothing on a local socket.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return arguments;
}

inline std::shared_ptr<grpc::Channel> OpenChannel(const std::string& socket) {
  return grpc::CreateCustomChannel(GrpcTarget(socket), grpc::InsecureChannelCredentials(),
                                   ChannelArguments());
}

}  // namespace kvdepot::client
