#include "server/tiers/cipher.h"
#include "server/tiers/tier.h"

namespace kvdepot::tiers {
namespace {

// Hands a tier its records with the cipher. The tier encrypts as it copies, which spares a buffer.
class EncryptedTier final : public Tier {
 public:
  EncryptedTier(std::unique_ptr<Tier> tier, std::string_view secret, bool reads_plain)
      : cipher_(secret), reads_plain_(reads_plain), tier_(std::move(tier)) {}

  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) override {
    return Find(&Tier::Contains, records, deadline);
  }
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) override {
    return Find(&Tier::Read, records, deadline);
  }
  std::vector<Outcome> Write(std::span<const Record> records, WriteMode mode,
                             absl::Time deadline) override {
    return tier_->Write(WithCipher(records), mode, deadline);
  }
  double ShareOf(uint64_t bytes, const Key& tenant) const override {
    return tier_->ShareOf(bytes + Message::kOverhead, tenant);
  }
  Report GetReport() const override {
    Report report = tier_->GetReport();
    report.mode += ", encrypted";
    return report;
  }

  // The rest is the tier's own.
  absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                  absl::Time deadline) override {
    return tier_->LineagesOf(scopes, deadline);
  }
  void Hold(bool hold) override { tier_->Hold(hold); }
  size_t branches_at_once() const override { return tier_->branches_at_once(); }
  absl::Duration answer_time() const override { return tier_->answer_time(); }
  absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) override {
    return tier_->Purge(breadth, scope, deadline);
  }
  absl::StatusOr<Amount> Run(const Sweep& sweep) override { return tier_->Run(sweep); }
  absl::StatusOr<std::vector<std::string>> ReadNote(const std::string& name,
                                                    absl::Time deadline) override {
    return tier_->ReadNote(name, deadline);
  }
  absl::Status WriteNote(const std::string& name, const std::string& text,
                         absl::Time deadline) override {
    return tier_->WriteNote(name, text, deadline);
  }
  std::map<Scope, Amount> Holdings() const override { return tier_->Holdings(); }
  void SetQuota(const Key& tenant, std::optional<uint64_t> bytes) override {
    tier_->SetQuota(tenant, bytes);
  }

 private:
  using Search = std::vector<bool> (Tier::*)(std::span<const Record>, absl::Time);

  std::vector<Record> WithCipher(std::span<const Record> records) const {
    std::vector<Record> encrypted(records.begin(), records.end());
    for (Record& record : encrypted) record.cipher = &cipher_;
    return encrypted;
  }

  std::vector<bool> Find(Search search, std::span<const Record> records, absl::Time deadline) {
    std::vector<bool> found = std::invoke(search, tier_, WithCipher(records), deadline);
    std::vector<Record> missing;
    for (size_t i = 0; reads_plain_ && i < records.size(); ++i) {
      if (!found[i]) missing.push_back(records[i]);
    }
    if (missing.empty()) return found;
    const std::vector<bool> plain = std::invoke(search, tier_, missing, deadline);
    for (size_t i = 0, next = 0; i < records.size(); ++i) {
      if (!found[i]) found[i] = plain[next++];
    }
    return found;
  }

  const Cipher cipher_;
  const bool reads_plain_;
  const std::unique_ptr<Tier> tier_;
};

}  // namespace

std::unique_ptr<Tier> Encrypted(std::unique_ptr<Tier> tier, std::string_view secret,
                                bool reads_plain) {
  return std::make_unique<EncryptedTier>(std::move(tier), secret, reads_plain);
}

}  // namespace kvdepot::tiers
