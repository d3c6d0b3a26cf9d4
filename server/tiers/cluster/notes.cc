#include "server/tiers/cluster/notes.h"

#include "common/status.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers::cluster {
namespace {

// Two years, in ms. A note must outlast every record, and those last a year at most.
constexpr const char* kNoteExpiry = "63072000000";

std::string ChecksumText(const std::string& text) {
  return fmt::format("{:016x}", tiers::ChecksumOf(std::as_bytes(std::span(text))));
}

}  // namespace

absl::StatusOr<std::optional<std::string>> Notes::Read(Session& session, const std::string& name,
                                                       absl::Time deadline) {
  const std::string key = prefix_ + name;
  // Renewing it also keeps the server from evicting it.
  const std::array<Request, 2> requests = {
      {{{{"PEXPIRE", key, kNoteExpiry}}}, {{{"GETEX", key + ":checksum", "PX", kNoteExpiry}}}}};
  bool exists = false;
  std::string stated;
  const auto take = [&](const Session::Answer& answer) {
    exists |= answer.reply.number == 1;
    stated += answer.reply.text;
  };
  KVD_RETURN_IF_ERROR(session.Run(requests, take, deadline));
  if (!exists) return std::nullopt;
  {
    const absl::MutexLock lock(&mutex_);
    if (const Copy& copy = last_read_[name]; !stated.empty() && copy.checksum == stated) {
      return copy.text;
    }
  }

  KVD_ASSIGN_OR_RETURN(const Session::Words reply, session.Ask({{{"GETEX", key}}}, deadline));
  const Copy copy{ChecksumText(reply.at(0)), reply.at(0)};
  if (copy.checksum != stated) {  // Two writers have crossed, or one died halfway.
    session.Ask({{{"PSETEX", key + ":checksum", kNoteExpiry, copy.checksum}}}, deadline)
        .IgnoreError();
  }
  const absl::MutexLock lock(&mutex_);
  last_read_[name] = copy;
  return copy.text;
}

absl::Status Notes::Write(Session& session, const std::string& name, const std::string& text,
                          absl::Time deadline) {
  const std::string key = prefix_ + name;
  KVD_RETURN_IF_ERROR(session.Ask({{{"PSETEX", key, kNoteExpiry, text}}}, deadline).status());
  return session.Ask({{{"PSETEX", key + ":checksum", kNoteExpiry, ChecksumText(text)}}}, deadline)
      .status();
}

}  // namespace kvdepot::tiers::cluster
