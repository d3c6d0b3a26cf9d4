#include "server/tiers/helper/helper_tier.h"

#include <absl/strings/ascii.h>
#include <absl/time/clock.h>

#include <set>

#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"
#include "server/tiers/helper/records.h"
#include "server/tiers/helper/shared_state.h"

namespace kvdepot::tiers::helper {
namespace {

absl::Status CheckOptions(const ClusterOptions& options) {
  const auto is_plain = [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '-' || letter == '_' || letter == '/';
  };
  const std::string& prefix = options.key_prefix;
  if (!std::ranges::all_of(prefix, is_plain) ||
      ("/" + prefix + "/").find("//") != std::string::npos) {
    return InvalidArgument(
        "not every store takes the key prefix {}; use letters, digits, - and _, with / between "
        "names",
        Quote(prefix));
  }
  return UnixAddress(DescriptorSocketPath(options.helper)).status();
}

class HelperTier final : public Tier {
 public:
  explicit HelperTier(const ClusterOptions& options)
      : store_(options, meter_), state_(store_, absl::FromChrono(options.timeout)) {}

  absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                  absl::Time deadline) override {
    return state_.LineagesOf(scopes, deadline);
  }

  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) override {
    return records_.Contains(records, deadline);
  }
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) override {
    return records_.Read(records, deadline);
  }
  std::vector<Outcome> Write(std::span<const Record> records, WriteMode /*mode*/,
                             absl::Time deadline) override {
    return records_.Write(records, deadline);
  }

  absl::Duration answer_time() const override {
    const std::optional<Store::Description> description = store_.description();
    return description ? description->answer_time : Tier::answer_time();
  }

  absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) override {
    return state_.RenewToken(TokenId(breadth, scope), deadline);
  }
  absl::StatusOr<Amount> Run(const Sweep& sweep) override;

  absl::StatusOr<std::vector<std::string>> ReadNote(const std::string& name,
                                                    absl::Time deadline) override {
    KVD_ASSIGN_OR_RETURN(std::optional<std::string> text, state_.ReadNote(name, deadline));
    return text ? std::vector{*std::move(text)} : std::vector<std::string>();
  }
  absl::Status WriteNote(const std::string& name, const std::string& text,
                         absl::Time deadline) override {
    return state_.WriteNote(name, text, deadline);
  }

  Report GetReport() const override {
    Report report = meter_.GetReport();
    const std::optional<Store::Description> description = store_.description();
    report.mode = description ? description->name : "no helper yet";
    report.reachable = store_.reachable();
    return report;
  }

 private:
  Meter meter_{"cluster"};
  Store store_;
  SharedState state_;
  Records records_{store_, meter_};
};

absl::StatusOr<Amount> HelperTier::Run(const Sweep& sweep) {
  Amount found;
  if (sweep.action == Sweep::kDrop) return found;
  const auto step_deadline = [] { return absl::Now() + absl::Minutes(1); };
  Store::Page page;
  do {
    if (!sweep.is_wanted()) return absl::CancelledError("it was cut short");
    KVD_ASSIGN_OR_RETURN(page, store_.ListRecords(page.next_token, step_deadline()));
    std::vector<Store::Range> starts;
    starts.reserve(page.keys.size());
    for (const std::string& key : page.keys) starts.push_back({key, kLongestTable, 0, false});
    std::set<std::string> selected;
    const auto take = [&](size_t value, std::span<const std::byte> start) {
      for (const PartHeader& header : TableIn(start)) {
        if (!sweep.selects(header.record.scope, header.provenance)) continue;
        if (header.offset == 0) found += {1, header.record.stored_bytes};
        if (sweep.action == Sweep::kErase) selected.insert(page.keys[value]);
      }
    };
    KVD_RETURN_IF_ERROR(store_.Get(starts, take, step_deadline()));
    KVD_RETURN_IF_ERROR(
        store_.Delete(std::vector(selected.begin(), selected.end()), step_deadline()));
  } while (!page.next_token.empty());
  return found;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> Open(const ClusterOptions& options) {
  KVD_RETURN_IF_ERROR(CheckOptions(options));
  return std::make_unique<HelperTier>(options);
}

std::vector<Finding> Probe(const ClusterOptions& options) {
  if (const absl::Status status = CheckOptions(options); !status.ok()) {
    return {{Finding::kProblem, MessageOf(status)}};
  }
  Meter meter("cluster", /*logs=*/false);
  const absl::StatusOr<Store::Description> description =
      Store(options, meter).Describe(absl::Now() + absl::Seconds(15));
  if (!description.ok()) return {{Finding::kProblem, MessageOf(description.status())}};
  std::vector<Finding> findings;
  for (const std::string& warning : description->warnings) {
    findings.push_back({Finding::kWarning, description->name + " answers, but " + warning});
  }
  if (findings.empty()) findings.push_back({Finding::kFine, description->name + " answers"});
  return findings;
}

uint64_t MemoryBytes() { return BufferBytes() + Packs::kMostRemembered * 128; }

}  // namespace kvdepot::tiers::helper
