#include "bench/tiers/private_server.h"

#include <absl/time/clock.h>
#include <hiredis/hiredis.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <span>

#include "common/status.h"

namespace kvdepot::bench {
namespace {

void AppendWord(const redisReply& reply, PrivateServer::Words& words) {
  if (reply.type == REDIS_REPLY_INTEGER) words.push_back(std::to_string(reply.integer));
  if (reply.str != nullptr) words.emplace_back(reply.str, reply.len);
}

}  // namespace

PrivateServer::PrivateServer(Words settings)
    : settings_(std::move(settings)), connection_(nullptr, redisFree) {}

absl::StatusOr<std::unique_ptr<PrivateServer>> PrivateServer::Start(Words settings) {
  std::unique_ptr<PrivateServer> server(new PrivateServer(std::move(settings)));
  absl::Status status = absl::AlreadyExistsError("");
  for (int tries = 0; tries < 10 && absl::IsAlreadyExists(status); ++tries) {
    // Below those that the kernel hands out, so that the port stays free over a restart.
    server->port_ = 12000 + 2 * static_cast<int>(std::random_device()() % 10000);
    status = server->Restart();
  }
  KVD_RETURN_IF_ERROR(status);
  return server;
}

absl::StatusOr<std::string> PrivateServer::FindProgram() const {
  KVD_ASSIGN_OR_RETURN(
      const std::filesystem::path found,
      FindTool({"valkey-server", "redis-server", "redis-check-rdb"}, "redis-tools"));
  if (found.filename() != "redis-check-rdb") return found;
  // Debian's redis-server is a link to this program, in a package that also starts a service.
  const std::filesystem::path link = folder_.path() / "redis-server";
  if (!exists(link)) create_symlink(found, link);
  return link;
}

absl::Status PrivateServer::Restart() {
  Kill();
  KVD_ASSIGN_OR_RETURN(const std::string program, FindProgram());
  Words arguments = {program, "--bind", "127.0.0.1", "--port", port(), "--save", ""};
  arguments.insert(arguments.end(), {"--dir", folder_.path(), "--rdb-del-sync-files", "yes"});
  const bool is_sentinel = std::ranges::count(settings_, "--sentinel") > 0;
  if (is_sentinel) {  // It needs a file in which to keep its state.
    std::ofstream(*arguments.insert(arguments.begin() + 1, folder_.path() / "sentinel.conf"))
        .flush();
  }
  arguments.insert(arguments.end(), settings_.begin(), settings_.end());
  if (std::ranges::count(settings_, "--cluster-enabled") > 0) {
    arguments.insert(arguments.end(), {"--cluster-port", bus_port()});
  }
  if (std::ranges::count(settings_, "--tls-cert-file") > 0) {
    arguments.insert(arguments.end(), {"--tls-port", bus_port()});
  }
  KVD_ASSIGN_OR_RETURN(process_, harness::Process::Start(arguments));

  // Only its own log proves that the port is not somebody else's.
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  const char* const ready = is_sentinel ? "Sentinel ID is" : "Ready to accept connections";
  while (process_->output().find(ready) == std::string::npos) {
    if (!process_->Wait(absl::Milliseconds(2)) && absl::Now() < deadline) continue;
    const std::string log = process_->output() + process_->errors();
    const bool is_taken = log.find("already in use") != std::string::npos;
    return {is_taken ? absl::StatusCode::kAlreadyExists : absl::StatusCode::kInternal,
            "the server did not start. It wrote:\n" + log};
  }
  connection_.reset(redisConnect("127.0.0.1", port_));
  redisSetTimeout(connection_.get(), {.tv_sec = 60});
  const std::array<std::string, 3> admin = {"--user", "admin", "on"};
  if (const auto rule = std::ranges::search(settings_, admin); !rule.empty()) {
    return Call({"AUTH", "admin", rule.end()->substr(1)}).status();
  }
  const auto password = std::ranges::find(settings_, "--requirepass");
  return Call(password == settings_.end() ? Words{"PING"} : Words{"AUTH", password[1]}).status();
}

absl::StatusOr<PrivateServer::Words> PrivateServer::Call(const Words& command) {
  std::vector<const char*> starts;
  std::vector<size_t> lengths;
  for (const std::string& word : command) {
    starts.push_back(word.data());
    lengths.push_back(word.size());
  }
  const std::unique_ptr<redisReply, void (*)(void*)> reply(
      static_cast<redisReply*>(
          redisCommandArgv(connection_.get(), command.size(), starts.data(), lengths.data())),
      freeReplyObject);
  if (!reply || reply->type == REDIS_REPLY_ERROR) {
    return absl::InternalError(
        fmt::format("{}: {}", command.front(), reply ? reply->str : connection_->errstr));
  }
  Words words;
  AppendWord(*reply, words);
  for (const redisReply* element : std::span(reply->element, reply->elements)) {
    AppendWord(*element, words);
  }
  return words;
}

absl::StatusOr<std::string> PrivateServer::Info(const std::string& name) {
  KVD_ASSIGN_OR_RETURN(const Words reply, Call({"INFO", "everything"}));
  const std::string& text = reply.at(0);
  const size_t line = text.find("\n" + name + ":");
  if (line == std::string::npos) return "";
  const size_t start = line + name.size() + 2;
  return text.substr(start, text.find('\r', start) - start);
}

}  // namespace kvdepot::bench
