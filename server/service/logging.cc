#include "server/service/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "proto/grpc_log.h"
#include "server/config/keys.h"

namespace kvdepot::service {
namespace {

// The levels are spdlog's, from debug on.
void Apply(config::LogLevel level) {
  spdlog::set_level(
      static_cast<spdlog::level::level_enum>(spdlog::level::debug + static_cast<int>(level)));
}

// The message as a JSON string.
class JsonMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& entry, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    const nlohmann::json text = std::string(entry.payload.begin(), entry.payload.end());
    out.append(text.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonMessage>();
  }
};

void LogLineOfGrpc(const std::string& line) { spdlog::debug("gRPC: {}", Quote(line)); }

}  // namespace

void StartLogging(config::LogLevel level, config::LogFormat format) {
  spdlog::set_default_logger(spdlog::stderr_color_mt("kvdepotd"));
  if (format == config::LogFormat::kJson) {
    auto json = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
    json->add_flag<JsonMessage>('*').set_pattern(
        R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","message":%*})");
    spdlog::set_formatter(std::move(json));
  } else {
    spdlog::set_pattern("%Y-%m-%d %T.%e %^%l%$ %v");
  }
  Apply(level);
  // Anyone who can reach a port can make gRPC report errors, so those are only for debugging.
  rpc::RedirectGrpcLog<LogLineOfGrpc>();
}

std::string GetLogLevel() {
  return config::LogLevelNames().at(spdlog::get_level() - spdlog::level::debug);
}

absl::Status SetLogLevel(const std::string& level) {
  config::LogLevel chosen{};
  KVD_RETURN_IF_ERROR(config::Choice({}, chosen, config::LogLevelNames()).read({{level}}));
  Apply(chosen);
  return absl::OkStatus();
}

bool RepeatFilter::IsNews(const std::string& text) {
  constexpr size_t kMostTexts = 100;
  if (const auto now = std::chrono::steady_clock::now(); now >= minute_end_) {
    minute_end_ = now + std::chrono::minutes(1);
    seen_.clear();
  }
  return seen_.size() < kMostTexts && seen_.insert(text).second;
}

}  // namespace kvdepot::service
