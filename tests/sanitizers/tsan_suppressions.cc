// Built in, so that they also hold in a child that runs as another user or in a container. Each is
// about memory that an uninstrumented library hands between threads with atomics of its own.
extern "C" const char* __tsan_default_suppressions() {
  return
      // These leave out only a library's own calls of malloc, memcpy and the like. First gRPC's
      // core, and what it uses for errors and for TLS.
      "called_from_lib:libgpr.so\n"
      "called_from_lib:libgrpc.so\n"
      "called_from_lib:libupb.so\n"
      "called_from_lib:libabsl_cord.so\n"
      "called_from_lib:libabsl_status.so\n"
      "called_from_lib:libabsl_time_zone.so\n"
      "called_from_lib:libcrypto.so\n"
      "called_from_lib:libssl.so\n"
      // Abseil's deadlock detector.
      "called_from_lib:libabsl_graphcycles_internal.so\n"
      // The text of gRPC's errors, which these two make with our copy of std::string's code.
      "race:libabsl_cord.so\n"
      "race:libabsl_status.so\n"
      // The count of a channel's owners, some of which are inside gRPC.
      "race:std::shared_ptr<grpc::ChannelInterface>::~shared_ptr\n"
      // A call's metadata, which gRPC frees once its own count of the call's owners is zero.
      "race:grpc_core::MetadataMap\n"
      // gRPC shuts down in the background, and a short program ends before it has joined them all.
      "thread:grpc_core::Thread::Thread\n";
}
