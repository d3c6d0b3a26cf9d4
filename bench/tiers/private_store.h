#pragma once

#include <map>

#include "bench/tiers/tools.h"
#include "client/harness/process.h"

namespace kvdepot::bench {

// A Mooncake Store or an S3 server of one's own, with telemetry off. The first is a master and one
// node; the second is SeaweedFS.
class PrivateStore {
 public:
  using Words = std::vector<std::string>;

  struct Options {
    std::string kind;  // "mooncake" or "s3".
    std::string host = "127.0.0.1";
    uint64_t mebibytes = 512;  // Of a Mooncake Store.
  };

  // Fails as not found if one of its programs is not on the PATH.
  static absl::StatusOr<std::unique_ptr<PrivateStore>> Start(Options options);

  ~PrivateStore() { Kill(); }

  // Starts it again on the same ports, empty, having killed it if need be.
  absl::Status Restart();
  void Kill();

  // What starts a helper for it, without --socket. `host` is where others reach that helper.
  Words HelperCommand(const std::string& host = "127.0.0.1") const;
  // Runs an action of own_client.py on it, and returns the output.
  absl::StatusOr<std::string> RunOwnClient(const Words& action) const;
  // Its records by key, as that client reads them.
  absl::StatusOr<std::map<std::string, std::string>> Dump() const;

  // The master or the S3 server. Requires that it is not killed.
  harness::Process& process() { return *server_; }

 private:
  explicit PrivateStore(Options options) : options_(std::move(options)) {}

  absl::Status StartMooncake();
  absl::Status StartS3();
  std::string Port(int index) const { return std::to_string(first_port_ + index); }
  std::string Address(int index) const { return options_.host + ":" + Port(index); }

  const Options options_;
  std::string server_program_;
  std::filesystem::path helper_program_;
  int first_port_ = 0;
  std::optional<ScratchFolder> folder_;
  std::unique_ptr<harness::Process> server_;
  std::unique_ptr<harness::Process> node_;
};

// A helper process, with a socket of its own.
class PrivateHelper {
 public:
  static absl::StatusOr<std::unique_ptr<PrivateHelper>> Start(PrivateStore::Words command);

  // On the same socket, having killed it if need be.
  absl::Status Restart();

  std::string socket() const { return folder_.path() / "helper.sock"; }
  harness::Process& process() { return *process_; }

 private:
  explicit PrivateHelper(PrivateStore::Words command) : command_(std::move(command)) {}

  const PrivateStore::Words command_;
  const ScratchFolder folder_;
  std::unique_ptr<harness::Process> process_;
};

}  // namespace kvdepot::bench
