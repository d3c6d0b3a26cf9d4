// The streams that the operators' service sends.

#pragma once

#include "kvdepot/v1/admin.grpc.pb.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

// A depot::Progress that sends ten messages a second at most, and the last one when it is
// destroyed.
class ProgressWriter {
 public:
  ProgressWriter(const grpc::ServerContext& context, grpc::ServerWriter<v1::Progress>& stream)
      : context_(context), stream_(stream) {}
  ProgressWriter(const ProgressWriter&) = delete;
  ProgressWriter& operator=(const ProgressWriter&) = delete;
  ~ProgressWriter() { stream_.Write(latest_); }

  bool operator()(const depot::Milestone& milestone);

 private:
  static constexpr auto kPeriod = std::chrono::milliseconds(100);

  const grpc::ServerContext& context_;
  grpc::ServerWriter<v1::Progress>& stream_;
  v1::Progress latest_;
  cache::Clock::time_point next_write_ = cache::Clock::now() + kPeriod;
};

// Returns when the reader has gone. A slow one holds up only this thread.
void StreamEvents(depot::Depot& depot, const v1::WatchEventsRequest& request,
                  const grpc::ServerContext& context,
                  grpc::ServerWriter<v1::WatchEventsResponse>& stream);

// The same for lookups.
void StreamRequests(depot::Depot& depot, const grpc::ServerContext& context,
                    grpc::ServerWriter<v1::WatchRequestsResponse>& stream);

}  // namespace kvdepot::service
