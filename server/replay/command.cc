// The replay command: its arguments and its report.

#include "server/replay/command.h"

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/replay/replay.h"

namespace kvdepot::replay {
namespace {

constexpr uint64_t kMostBlocks = 1'000'000'000;

struct ReplayArguments {
  std::string trace;
  std::vector<uint64_t> capacities;
  std::string policy;  // Empty: all, or for JSON the default.
  uint32_t block_tokens = 512;
  std::string block_size;
  bool json = false;
};

absl::StatusOr<Trace> Read(ReplayArguments& arguments) {
  if (arguments.trace == "-") return ReadTrace(std::cin, arguments.block_tokens);
  std::ifstream file(arguments.trace, std::ios::binary);
  if (!file) return SystemError("cannot open it");
  return ReadTrace(file, arguments.block_tokens);
}

// 0 if it was not given.
absl::StatusOr<uint64_t> BlockBytes(const ReplayArguments& arguments) {
  if (arguments.block_size.empty()) return 0;
  KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(arguments.block_size));
  if (bytes > 0 && bytes <= 4 * kGiB) return bytes;
  return InvalidArgument("it must be from 1 byte to 4 GiB");
}

auto Policies(const ReplayArguments& arguments) {
  std::vector<std::pair<std::string, cache::Policy::Name>> policies;
  const std::vector<std::string> names = cache::PolicyNames();
  for (size_t i = 0; i < names.size(); ++i) {
    if (arguments.policy.empty() || arguments.policy == names[i]) {
      policies.emplace_back(names[i], static_cast<cache::Policy::Name>(i));
    }
  }
  return policies;
}

// Those that were given; or some around the only one; or some up to where nothing is evicted.
std::set<uint64_t> Capacities(const std::vector<uint64_t>& given, uint64_t distinct_blocks) {
  if (given.size() > 1) return {given.begin(), given.end()};
  std::set<uint64_t> capacities;
  if (given.size() == 1) {
    capacities = {given[0] / 4, given[0] / 2, given[0], given[0] * 2, given[0] * 4};
  } else {
    for (int halvings = 0; halvings < 7; ++halvings) {
      capacities.insert(std::bit_floor(distinct_blocks) >> halvings);
    }
    capacities.insert(distinct_blocks);
  }
  capacities.erase(0);
  return capacities;
}

void PrintJson(const ReplayArguments& arguments, const Trace& trace, uint64_t block_bytes) {
  const auto [name, policy] = Policies(arguments).front();
  const uint64_t capacity = arguments.capacities.front();
  nlohmann::ordered_json report = {
      {"policy", name},
      {"capacity_blocks", capacity},
      {"requests", trace.size()},
      {"blocks", CountBlocks(trace)},
      {"distinct_blocks", CountDistinctBlocks(trace)},
      {"hit_rate", HitRate(trace, capacity, policy, arguments.block_tokens)}};
  if (block_bytes > 0) report["capacity_bytes"] = capacity * block_bytes;
  fmt::print("{}\n", report.dump(2));
}

void PrintTable(const ReplayArguments& arguments, const Trace& trace, uint64_t block_bytes) {
  const uint64_t distinct_blocks = CountDistinctBlocks(trace);
  fmt::print("{} requests for {} blocks of {} tokens, {} of them distinct; hit rates from cold\n",
             trace.size(), CountBlocks(trace), arguments.block_tokens, distinct_blocks);
  const auto print_capacity = [&](const auto& blocks, std::string_view size) {
    fmt::print("{:>10}", blocks);
    if (block_bytes > 0) fmt::print("{:>12}", size);
  };
  print_capacity("blocks", "pool");
  for (const auto& [name, policy] : Policies(arguments)) fmt::print("{:>10}", name);
  fmt::print("\n");
  for (const uint64_t capacity : Capacities(arguments.capacities, distinct_blocks)) {
    print_capacity(capacity, FormatBytes(capacity * block_bytes));
    for (const auto& [name, policy] : Policies(arguments)) {
      fmt::print("{:>9.1f}%", HitRate(trace, capacity, policy, arguments.block_tokens) * 100);
    }
    fmt::print("{}\n", capacity >= distinct_blocks ? "  holds everything" : "");
  }
}

absl::Status Run(ReplayArguments& arguments) {
  if (arguments.json && arguments.capacities.size() != 1) {
    return InvalidArgument("--json reports one capacity; give it with --capacity-blocks");
  }
  const absl::StatusOr<uint64_t> block_bytes = BlockBytes(arguments);
  KVD_RETURN_IF_ERROR(Within("--block-size", block_bytes.status()));
  const absl::StatusOr<Trace> trace = Read(arguments);
  KVD_RETURN_IF_ERROR(Within(Quote(arguments.trace), trace.status()));
  (arguments.json ? PrintJson : PrintTable)(arguments, *trace, *block_bytes);
  return absl::OkStatus();
}

}  // namespace

std::function<absl::Status(bool json)> AddOptions(CLI::App& command) {
  const auto arguments = std::make_shared<ReplayArguments>();
  command
      .add_option("trace", arguments->trace,
                  "JSON lines with timestamp, input_length and hash_ids; - for standard input")
      ->required();
  command
      .add_option("--capacity-blocks", arguments->capacities,
                  "The pool's capacity. A table shows others around it, unless this is repeated")
      ->allow_extra_args(false)
      ->check(CLI::Range(uint64_t{1}, kMostBlocks));
  command.add_option("--policy", arguments->policy, "The daemon's host_pool.eviction")
      ->check(CLI::IsMember(cache::PolicyNames()));
  command.add_option("--block-tokens", arguments->block_tokens, "Tokens for each of the hash_ids")
      ->capture_default_str()
      ->check(CLI::Range(1U, limits::kChunkTokens));
  command.add_option("--block-size", arguments->block_size,
                     "The KV of one block, such as 64MiB, to show capacities as sizes");
  command.add_flag("--json", arguments->json, "Print one JSON object, for one capacity and policy");
  return [arguments](bool json) {
    arguments->json |= json;
    return Run(*arguments);
  };
}

}  // namespace kvdepot::replay
