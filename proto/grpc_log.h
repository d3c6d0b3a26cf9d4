#pragma once

#include <grpcpp/grpcpp.h>

#include <string>

// From 1.65 on, gRPC logs through Abseil. Old releases do not define these macros.
#if GRPC_CPP_VERSION_MAJOR * 100 + GRPC_CPP_VERSION_MINOR >= 165
#define KVDEPOT_GRPC_LOGS_TO_ABSEIL
#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink_registry.h>
#else
#include <grpc/support/log.h>
#endif

namespace kvdepot::rpc {

// Sends gRPC's own log lines to `kReceive`, and not to standard error. Call it once.
template <void (*kReceive)(const std::string& line)>
void RedirectGrpcLog() {
#ifdef KVDEPOT_GRPC_LOGS_TO_ABSEIL
  struct Sink final : absl::LogSink {
    void Send(const absl::LogEntry& entry) override { kReceive(std::string(entry.text_message())); }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink);  // gRPC's threads may log until the process has ended.
#else
  gpr_set_log_function([](gpr_log_func_args* entry) { kReceive(entry->message); });
#endif
}

}  // namespace kvdepot::rpc
