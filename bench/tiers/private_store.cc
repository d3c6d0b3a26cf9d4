#include "bench/tiers/private_store.h"

#include <absl/strings/escaping.h>
#include <absl/time/clock.h>
#include <netinet/in.h>

#include <fstream>
#include <random>
#include <sstream>

#include "client/harness/private_daemon.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

using Words = PrivateStore::Words;

constexpr std::array kPartsOfSeaweed = {"s3", "master", "volume", "filer"};
constexpr int kPortsOfStore = 2 * kPartsOfSeaweed.size();
constexpr const char* kHelperIsReady = "listening at";

Words Joined(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Keeps the clients from the user's own credentials, proxies and cloud metadata.
Words InOwnEnvironment(const Words& command) {
  return Joined({"/usr/bin/env", "-i", "AWS_ACCESS_KEY_ID=kvdepot", "AWS_SECRET_ACCESS_KEY=kvdepot",
                 "AWS_DEFAULT_REGION=us-east-1", "AWS_EC2_METADATA_DISABLED=true",
                 "AWS_CONFIG_FILE=/dev/null", "AWS_SHARED_CREDENTIALS_FILE=/dev/null"},
                command);
}

absl::StatusOr<std::unique_ptr<harness::Process>> StartAndAwait(const Words& command,
                                                                const std::string& line) {
  KVD_ASSIGN_OR_RETURN(auto process, harness::Process::Start(command));
  const absl::Time deadline = absl::Now() + absl::Minutes(2);
  for (;;) {
    const bool has_ended = process->Wait(absl::Milliseconds(10)).has_value();
    const std::string log = process->output() + process->errors();
    if (log.find("ddress already in use") != std::string::npos)
      return absl::AlreadyExistsError(log);
    if (log.find(line) != std::string::npos) return process;
    if (has_ended || absl::Now() > deadline) {
      return absl::InternalError("a store or its helper did not start. It wrote:\n" + log);
    }
  }
}

// Not every server says so if one of its ports is taken.
bool ArePortsFree(int first) {
  for (int port = first; port < first + kPortsOfStore; ++port) {
    const UniqueFd probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
    if (bind(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
      return false;
  }
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<PrivateStore>> PrivateStore::Start(Options options) {
  const bool is_s3 = options.kind == "s3";
  const std::string extra = "kvdepot[" + options.kind + "]";
  std::unique_ptr<PrivateStore> store(new PrivateStore(std::move(options)));
  KVD_ASSIGN_OR_RETURN(store->helper_program_,
                       FindTool({"kvdepot-" + store->options_.kind}, extra));
  KVD_ASSIGN_OR_RETURN(store->server_program_, is_s3 ? FindTool({"weed"}, "seaweedfs")
                                                     : FindTool({"mooncake_master"}, extra));
  absl::Status status = absl::AlreadyExistsError("");
  for (int tries = 0; tries < 10 && absl::IsAlreadyExists(status); ++tries) {
    // Below those of PrivateServer, and those that Mooncake's nodes and the kernel choose.
    store->first_port_ = 10000 + kPortsOfStore * static_cast<int>(std::random_device()() % 250);
    if (!ArePortsFree(store->first_port_)) continue;
    status = store->Restart();
  }
  KVD_RETURN_IF_ERROR(status);
  return store;
}

absl::Status PrivateStore::Restart() {
  Kill();
  folder_.emplace();
  return options_.kind == "s3" ? StartS3() : StartMooncake();
}

void PrivateStore::Kill() {
  server_.reset();
  node_.reset();
  // SeaweedFS has no option for where these go.
  for (int index = 1; options_.kind == "s3" && index < kPortsOfStore; index += 2) {
    const std::string socket =
        fmt::format("/tmp/seaweedfs-{}-grpc-{}.sock", kPartsOfSeaweed.at(index / 2), Port(index));
    if (folder_) unlink(socket.c_str());
  }
}

absl::Status PrivateStore::StartMooncake() {
  KVD_ASSIGN_OR_RETURN(
      server_,
      StartAndAwait({server_program_, "--rpc_address=" + options_.host, "--rpc_port=" + Port(0),
                     "--metrics_host=" + options_.host, "--metrics_port=" + Port(1),
                     "--enable_metric_reporting=false", "--default_kv_lease_ttl=2000"},
                    "Master service started"));
  const Words node = {"--socket", folder_->path() / "node.sock", "--segment-size",
                      fmt::format("{}MiB", options_.mebibytes)};
  KVD_ASSIGN_OR_RETURN(node_,
                       StartAndAwait(Joined(HelperCommand(options_.host), node), kHelperIsReady));
  return absl::OkStatus();
}

absl::Status PrivateStore::StartS3() {
  const std::string users = folder_->path() / "users.json";
  std::ofstream(users) << R"({"identities": [{"name": "kvdepot", "actions": ["Admin"],
      "credentials": [{"accessKey": "kvdepot", "secretKey": "kvdepot"}]}]})";
  // One volume is enough, and more would slow the first write down.
  Words command = {"/usr/bin/env",
                   "WEED_MASTER_VOLUME_GROWTH_COPY_1=1",
                   server_program_,
                   "-logtostderr",
                   "server",
                   "-dir=" + folder_->path().string(),
                   "-ip=" + options_.host,
                   "-ip.bind=" + options_.host,
                   "-master.telemetry=false",
                   "-master.peers=none",
                   "-master.volumeSizeLimitMB=1024",
                   "-volume.max=64",
                   "-volume.minFreeSpace=1MiB",
                   "-s3",
                   "-s3.config=" + users,
                   "-s3.port.iceberg=0",
                   "-s3.localSocket=" + (folder_->path() / "s3.sock").string(),
                   "-filer.localSocket=" + (folder_->path() / "filer.sock").string()};
  for (int index = 0; const char* const part : kPartsOfSeaweed) {
    command.push_back(fmt::format("-{}.port={}", part, Port(index++)));
    command.push_back(fmt::format("-{}.port.grpc={}", part, Port(index++)));
  }
  KVD_ASSIGN_OR_RETURN(server_, StartAndAwait(command, "Start Seaweed S3 API Server"));
  return RunOwnClient({"prepare"}).status();
}

Words PrivateStore::HelperCommand(const std::string& host) const {
  if (options_.kind == "s3") {
    return InOwnEnvironment(
        {helper_program_, "--bucket", "kvdepot", "--endpoint-url", "http://" + Address(0)});
  }
  return InOwnEnvironment({"MC_TCP_BIND_ADDRESS=" + host, helper_program_, "--master", Address(0),
                           "--master-http", Address(1), "--host", host});
}

absl::StatusOr<std::string> PrivateStore::RunOwnClient(const Words& action) const {
  const std::filesystem::path programs =
      std::filesystem::path(harness::ProgramPath("kvdepotd")).parent_path();
  const Words script = {helper_program_.parent_path() / "python",
                        programs / "../share/kvdepot/own_client.py", options_.kind, Address(0)};
  return RunTool(InOwnEnvironment(Joined(script, action)));
}

absl::StatusOr<std::map<std::string, std::string>> PrivateStore::Dump() const {
  KVD_ASSIGN_OR_RETURN(const std::string text, RunOwnClient({"dump"}));
  std::map<std::string, std::string> values;
  std::istringstream lines(text);
  for (std::string key, hex; std::getline(lines, key, ' ') && std::getline(lines, hex);) {
    values[key] = absl::HexStringToBytes(hex);
  }
  return values;
}

absl::StatusOr<std::unique_ptr<PrivateHelper>> PrivateHelper::Start(Words command) {
  std::unique_ptr<PrivateHelper> helper(new PrivateHelper(std::move(command)));
  KVD_RETURN_IF_ERROR(helper->Restart());
  return helper;
}

absl::Status PrivateHelper::Restart() {
  process_.reset();
  KVD_ASSIGN_OR_RETURN(process_,
                       StartAndAwait(Joined(command_, {"--socket", socket()}), kHelperIsReady));
  return absl::OkStatus();
}

}  // namespace kvdepot::bench
