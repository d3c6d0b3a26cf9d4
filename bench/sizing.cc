// kvdepot-bench sizing: feeds a trace through a real daemon, and compares what `kvdepot sizing`
// then says with a replay of the whole trace.

#include <absl/time/clock.h>

#include <fstream>
#include <iostream>
#include <numeric>

#include "bench/commands.h"
#include "bench/figures.h"
#include "client/cpp/admin.h"
#include "client/harness/attach.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "common/text.h"
#include "server/replay/replay.h"

namespace kvdepot::bench {
namespace {

struct SizingArguments {
  std::string trace;
  uint64_t capacity_blocks = 2000;
  uint32_t block_kib = 1024;
  double seconds = 60;
  bool json = false;
};

constexpr uint32_t kTraceBlockTokens = 512;
constexpr size_t kBlocksInAStore = 4;

// Returns the blocks that hit, and gives each request the time at which it was really sent. Nothing
// is loaded, since that would not change the cache.
absl::StatusOr<uint64_t> Feed(replay::Trace& trace, Client& client, double seconds) {
  std::array<int64_t, kBlocksInAStore> blocks{};
  std::iota(blocks.begin(), blocks.end(), 0);
  const absl::Time start = absl::Now();
  uint64_t hits = 0;
  const double scale = seconds / std::max(trace.back().seconds, 1e-9);
  for (auto& [time, prompt] : trace) {
    absl::SleepFor(start + absl::Seconds(time * scale) - absl::Now());
    time = absl::ToDoubleSeconds(absl::Now() - start);
    const std::vector<Key> keys = replay::KeysOf(prompt);
    const Hit hit = client.Lookup(keys).get();
    KVD_RETURN_IF_ERROR(hit.status);
    client.Release(hit.lease);
    hits += hit.chunks;
    for (uint32_t first = hit.chunks; first < keys.size(); first += kBlocksInAStore) {
      const size_t end = std::min(keys.size(), first + kBlocksInAStore);
      const StoreRequest store{.keys = std::span(keys).first(end),
                               .first_chunk = first,
                               .addresses = {Blocks{std::span(blocks).first(end - first)}},
                               .ends_request = end == keys.size()};
      KVD_RETURN_IF_ERROR(client.Store(store).Wait().status);
    }
  }
  return hits;
}

absl::Status CompareSizing(const SizingArguments& arguments) {
  std::ifstream file(arguments.trace, std::ios::binary);
  if (arguments.trace != "-" && !file) return SystemError("cannot open " + Quote(arguments.trace));
  uint32_t block_tokens = kTraceBlockTokens;
  KVD_ASSIGN_OR_RETURN(const replay::Trace trace,
                       replay::ReadTrace(arguments.trace == "-" ? std::cin : file, block_tokens));

  const harness::ModelShape shape{.layers = 1,
                                  .heads = 1,
                                  .head_size = arguments.block_kib / 2,
                                  .block_tokens = kTraceBlockTokens};
  KVD_ASSIGN_OR_RETURN(const auto daemon,
                       harness::PrivateDaemon::Create(fmt::format(
                           "host_pool.size: {}", arguments.capacity_blocks * shape.block_bytes())));
  KVD_RETURN_IF_ERROR(daemon->Start());
  KVD_ASSIGN_OR_RETURN(const auto worker, harness::PagedWorker::Create(harness::Backend::kCpu,
                                                                       shape, kBlocksInAStore));
  KVD_ASSIGN_OR_RETURN(const auto client, harness::Attach(worker->Options(), daemon->socket()));
  replay::Trace as_sent = trace;
  KVD_ASSIGN_OR_RETURN(const uint64_t hits, Feed(as_sent, *client, arguments.seconds));

  const absl::Time asked = absl::Now();
  KVD_ASSIGN_OR_RETURN(const auto sizing,
                       client::Admin({.socket = daemon->socket()})
                           .Call(&client::Admin::Stub::GetSizing, {}, std::chrono::minutes(10)));
  const auto share = [](uint64_t part, uint64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  const uint64_t blocks = replay::CountBlocks(trace);
  nlohmann::ordered_json figures = {
      {"sizing_seconds", absl::ToDoubleSeconds(absl::Now() - asked)},
      {"share_of_trace_sampled", share(sizing.lookup_tokens(), blocks * kTraceBlockTokens)},
      {"daemon_hit_rate", share(hits, blocks)}};
  double worst = 0;
  double worst_at_own_pace = 0;
  for (const v1::GetSizingResponse::Point& point : sizing.points()) {
    const uint64_t capacity = point.pool_bytes() / shape.block_bytes();
    const double estimate = share(point.hit_tokens(), sizing.lookup_tokens());
    const double replayed = replay::HitRate(as_sent, capacity, cache::Policy::Name::kAdaptive);
    figures[fmt::format("sizing_at_{}", capacity)] = estimate;
    figures[fmt::format("replay_at_{}", capacity)] = replayed;
    if (2 * capacity >= arguments.capacity_blocks && capacity <= 4 * arguments.capacity_blocks) {
      worst = std::max(worst, std::abs(estimate - replayed));
      const double at_own_pace = replay::HitRate(trace, capacity, cache::Policy::Name::kAdaptive);
      worst_at_own_pace = std::max(worst_at_own_pace, std::abs(estimate - at_own_pace));
    }
  }
  figures["worst_points_half_to_4x"] = 100 * worst;
  figures["worst_points_at_own_pace"] = 100 * worst_at_own_pace;
  PrintFigures(figures, arguments.json);
  return absl::OkStatus();
}

}  // namespace

Command AddSizing(CLI::App& parent) {
  const auto arguments = std::make_shared<SizingArguments>();
  CLI::App* const app = parent.add_subcommand(
      "sizing", "Feed a trace through a daemon, and compare its sizing with a full replay");
  app->add_option("trace", arguments->trace, "As for replay, in blocks of 512 tokens")->required();
  app->add_option("--capacity-blocks", arguments->capacity_blocks, "The pool's capacity")
      ->capture_default_str()
      ->check(CLI::Range(4, 1'000'000));
  app->add_option("--block-kib", arguments->block_kib, "The KV of one block")
      ->capture_default_str()
      ->check(CLI::IsMember({16, 64, 128, 256, 1024, 4096}));
  app->add_option("--seconds", arguments->seconds, "How long the trace is to take, at least")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 86400.0));
  app->add_flag("--json", arguments->json, "Print one JSON object");
  return {app, [arguments] { return CompareSizing(*arguments); }};
}

}  // namespace kvdepot::bench
