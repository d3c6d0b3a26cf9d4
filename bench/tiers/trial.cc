#include "bench/tiers/trial.h"

#include <absl/time/clock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "bench/median.h"
#include "bench/tiers/record_set.h"
#include "client/harness/stopwatch.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

using Measure = std::function<absl::StatusOr<double>()>;

// Bytes a second in each round.
struct Rates {
  double ratio() const { return Median(ours) / Median(theirs); }
  std::vector<double> ratios() const {
    std::vector<double> ratios(ours.size());
    std::ranges::transform(ours, theirs, ratios.begin(), std::divides());
    return ratios;
  }

  std::vector<double> ours;
  std::vector<double> theirs;
};

absl::Time Soon() { return absl::Now() + absl::Minutes(5); }

absl::Status Lost(const tiers::Tier& tier) {
  return absl::DataLossError("the tier lost a record: " + tier.GetReport().last_error.ToString());
}

// Calls move(batch, is_last) until it returns false.
absl::StatusOr<double> TimeBatches(
    const TierLoad& load, const tiers::Tier& tier, std::span<const tiers::Record> records,
    const std::function<bool(std::span<const tiers::Record>, bool)>& move) {
  const size_t batch = std::max<uint64_t>(load.batch_bytes / load.record_bytes, 1);
  const harness::Stopwatch stopwatch;
  while (!records.empty()) {
    const size_t count = std::min(batch, records.size());
    if (!move(records.first(count), count == records.size())) return Lost(tier);
    records = records.subspan(count);
  }
  return static_cast<double>(load.moved_bytes()) / stopwatch.seconds();
}

absl::StatusOr<double> TimeWrites(const TierLoad& load, tiers::Tier& tier, const RecordSet& set) {
  return TimeBatches(load, tier, set.records(), [&](auto batch, bool is_last) {
    const auto mode = is_last ? tiers::WriteMode::kFlush : tiers::WriteMode::kBehind;
    return Tally::Of(tier.Write(batch, mode, Soon())).written == batch.size();
  });
}

absl::StatusOr<double> TimeReads(const TierLoad& load, tiers::Tier& tier, const RecordSet& set) {
  std::vector<tiers::Record> shuffled(set.records().begin(), set.records().end());
  std::ranges::shuffle(shuffled, std::mt19937(1));
  return TimeBatches(load, tier, shuffled, [&](auto batch, bool /*is_last*/) {
    return tier.Read(batch, Soon()) == std::vector(batch.size(), true);
  });
}

absl::Status TakeTurns(int round, const Measure& ours, const Measure& theirs, Rates& rates) {
  for (const int turn : {round, round + 1}) {
    KVD_ASSIGN_OR_RETURN(const double rate, turn % 2 == 0 ? ours() : theirs());
    if (round > 0) (turn % 2 == 0 ? rates.ours : rates.theirs).push_back(rate);
  }
  return absl::OkStatus();
}

// Round 0 is not counted: it is the first to touch the disk's blocks or the server's memory.
absl::Status RunRound(int round, const TierLoad& load, tiers::Tier& tier,
                      const Yardstick& yardstick, Rates& writes, Rates& reads) {
  const tiers::Scope scope;
  KVD_ASSIGN_OR_RETURN(const auto generations, tier.GenerationsOf({&scope, 1}, Soon()));
  RecordSet set(NumberedRecords(scope, generations.front(), round * load.records(),
                                std::vector(load.records(), load.record_bytes)));
  set.Fill();
  KVD_RETURN_IF_ERROR(
      TakeTurns(round, [&] { return TimeWrites(load, tier, set); }, yardstick.write, writes));
  set.Fill(/*variant=*/1);
  KVD_RETURN_IF_ERROR(
      TakeTurns(round, [&] { return TimeReads(load, tier, set); }, yardstick.read, reads));
  for (size_t i = 0; i < load.records(); ++i) {
    if (!set.IsExact(i)) return absl::DataLossError("the tier returned wrong bytes");
  }
  return yardstick.end_round();
}

void Print(const TierLoad& load, const tiers::Tier::Report& tier, const std::string& yardstick,
           const Rates& writes, const Rates& reads) {
  const std::array directions = {std::pair(std::string("write"), writes),
                                 std::pair(std::string("read"), reads)};
  if (load.json) {
    nlohmann::ordered_json report = {{"tier", tier.name},
                                     {"mode", tier.mode},
                                     {"limit", yardstick},
                                     {"record_bytes", load.record_bytes},
                                     {"bytes", load.moved_bytes()},
                                     {"rounds", load.rounds},
                                     {"verified", true}};
    for (const auto& [name, rates] : directions) {
      report[name + "_gb_per_s"] = Median(rates.ours) / 1e9;
      report[name + "_limit_gb_per_s"] = Median(rates.theirs) / 1e9;
      report[name + "_ratio"] = rates.ratio();
      report[name + "_ratio_by_round"] = rates.ratios();
    }
    fmt::print("{}\n", report.dump(2));
    return;
  }
  fmt::print("{} in records of {} ({}) beside {}; median of {} rounds, every byte verified\n",
             FormatBytes(load.moved_bytes()), FormatBytes(load.record_bytes), tier.mode, yardstick,
             load.rounds);
  fmt::print("{:<6}{:>8}{:>12}{:>7}\n", "", "GB/s", "limit GB/s", "ratio");
  for (const auto& [name, rates] : directions) {
    fmt::print("{:<6}{:>8.2f}{:>12.2f}{:>7.2f}\n", name, Median(rates.ours) / 1e9,
               Median(rates.theirs) / 1e9, rates.ratio());
  }
}

}  // namespace

void TierLoad::AddOptions(CLI::App& app) {
  const auto add_size = [&](const char* name, uint64_t& size, const char* help, uint64_t most) {
    app.add_option(name, size, help)
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->check(CLI::Range(4 * kKiB, most).description(""))
        ->type_name("SIZE")
        ->default_str(FormatBytes(size));
  };
  add_size("--record-size", record_bytes, "One record", 256 * kMiB);
  add_size("--size", bytes, "What a round writes and then reads", 1024 * kGiB);
  add_size("--batch-size", batch_bytes, "What one call moves", 1024 * kGiB);
  app.add_option("--rounds", rounds, "Timed rounds")
      ->check(CLI::Range(1, 10000))
      ->capture_default_str();
  app.add_flag("--json", json, "Print one JSON object");
}

absl::Status CompareTier(const TierLoad& load, tiers::Tier& tier, const Yardstick& yardstick) {
  Rates writes;
  Rates reads;
  for (int round = 0; round <= load.rounds; ++round) {
    KVD_RETURN_IF_ERROR(RunRound(round, load, tier, yardstick, writes, reads));
  }
  Print(load, tier.GetReport(), yardstick.name, writes, reads);
  return absl::OkStatus();
}

}  // namespace kvdepot::bench
