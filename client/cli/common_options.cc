#include "client/cli/common_options.h"

#include "common/files.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

bool MayExist(const std::string& socket) {
  return access(AdminSocketPath(socket).c_str(), F_OK) == 0 || errno == EACCES;
}

absl::StatusOr<std::string> ReadIfNamed(const std::string& path) {
  return path.empty() ? "" : ReadSmallFile(path);
}

}  // namespace

void CommonOptions::AddTo(CLI::App& app) {
  const auto not_empty = [](const std::string& text) { return text.empty() ? "it is empty" : ""; };
  const auto add = [&](const char* name, std::string& variable, const char* type,
                       const std::string& help) {
    return app.add_option(name, variable, help)->type_name(type)->check(not_empty);
  };
  app.add_flag("--json", json, "Print JSON");
  CLI::Option* const local =
      add("--socket", socket, "PATH",
          fmt::format("The daemon's socket (default $KVDEPOT_SOCKET, {} or {})",
                      DefaultSocketPath(), kServiceSocketPath));
  add("--address", address, "HOST:PORT", "Use the daemon's tcp.admin instead")->excludes(local);
  add("--token-file", token_file, "FILE",
      "Holds the daemon's access.admin_token, or its tcp.token for reading only");
  add("--ca", ca_file, "FILE", "The authority that signed the daemon's TLS certificate");
  CLI::Option* const key = add("--key", key_file, "FILE", "The private key of --certificate");
  key->needs(add("--certificate", certificate_file, "FILE",
                 "A client certificate, for a daemon with tcp.client_ca")
                 ->needs(key));
}

std::string CommonOptions::Socket() const { return socket.empty() ? FindSocket() : socket; }

absl::StatusOr<client::AdminTarget> CommonOptions::Target() const {
  client::AdminTarget target{.socket = Socket(), .address = address, .was_found = socket.empty()};
  if (address.empty() && MayExist(target.socket)) {
    KVD_RETURN_IF_ERROR(CheckSocketFolder(target.socket));
  }
  if (!token_file.empty()) {
    KVD_ASSIGN_OR_RETURN(target.token, ReadSecretFile(token_file));
  }
  KVD_ASSIGN_OR_RETURN(target.tls.pem_root_certs, ReadIfNamed(ca_file));
  KVD_ASSIGN_OR_RETURN(target.tls.pem_cert_chain, ReadIfNamed(certificate_file));
  KVD_ASSIGN_OR_RETURN(target.tls.pem_private_key, ReadIfNamed(key_file));
  return target;
}

absl::Status CommonOptions::WithOtherPlaces(const absl::Status& status) const {
  if (!absl::IsUnavailable(status) || !socket.empty() || !address.empty() ||
      SocketFromEnvironment() || MayExist(Socket())) {
    return status;
  }
  return absl::UnavailableError(
      fmt::format("{} (there is none at {} either)", MessageOf(status), Quote(kServiceSocketPath)));
}

}  // namespace kvdepot::cli
