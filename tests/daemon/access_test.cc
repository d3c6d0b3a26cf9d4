// Who may attach, read and change: users, groups, tenants, tokens and TLS.

#include <fstream>

#include "client/cpp/channel.h"
#include "common/hash.h"
#include "tests/support/operator_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kToken = "0123456789abcdef";

class FaultsAccess : public OperatorTest {
 protected:
  // Opens the daemon's folder to all, so that only the sockets' own permissions count.
  Result As(const char* user, const char* group, Arguments arguments) {
    const fs::path program = daemon().folder() / "kvdepot";
    fs::copy(harness::ProgramPath("kvdepot"), program, fs::copy_options::skip_existing);
    for (const fs::path& path : {daemon().folder(), program})
      fs::permissions(path, fs::perms(0755));
    arguments.insert(arguments.begin(), {"--reuid", user, "--regid", group, "--clear-groups",
                                         program, "--socket", socket()});
    return RunScript(R"(LD_LIBRARY_PATH=$0/../lib setpriv "$@")", arguments);
  }
  Result StoreAs(const char* user, const char* group) {
    return As(user, group, {"demo-worker", "store", "cpu", "16"});
  }

  // The tenant that a worker gets.
  absl::StatusOr<std::string> TenantFor(const std::string& tenant, const std::string& token) {
    Worker worker(backend(), kSmallModel, 1);
    ClientOptions options = worker.kv().Options();
    options.tenant = tenant;
    options.token = token;
    RawClient raw(socket(), options);
    if (const auto response = raw.Attach(); !response.ok()) return response.status();
    return Must(Admin().Call(&client::Admin::Stub::ListWorkers)).workers().rbegin()->tenant();
  }

  void StartWithSecrets(const std::string& tcp) {
    PrepareDaemon("16MiB",
                  "access.admin_token_file: admin.token\n"
                  "tcp: {admin: 0, metrics: 0, certificate: tls.crt, key: tls.key, " +
                      tcp + "}");
    MakeSecrets(daemon().folder());
    Must(daemon().Start());
  }
  // In the daemon's folder, with $admin and $metrics set to its addresses.
  Result Remote(const std::string& script) {
    return RunScript(
        R"(cd "$1"; admin=$2; metrics=$3; curl="curl -sS --noproxy 127.0.0.1"; )" + script,
        {daemon().folder(), Status().admin_address(), Status().metrics_address()});
  }
};
ON_THE_HOST(FaultsAccess);

// The process's TCP and UDP sockets.
int NetworkSockets(pid_t pid) {
  const std::string proc = fmt::format("/proc/{}/", pid);
  std::string tables;
  for (const char* table : {"tcp", "tcp6", "udp", "udp6"}) {
    std::ifstream file(proc + "net/" + table);
    tables.append(std::istreambuf_iterator<char>(file), {});
  }
  int count = 0;
  for (const auto& entry : fs::directory_iterator(proc + "fd")) {
    std::error_code closed;
    const std::string target = fs::read_symlink(entry, closed);
    if (!target.starts_with("socket:[")) continue;
    count += tables.find(" " + target.substr(8, target.size() - 9) + " ") != tables.npos ? 1 : 0;
  }
  return count;
}

// Failure case 33.
TEST_P(FaultsAccess, ByDefaultNothingListensOnANetworkAndOtherUsersAreShutOut) {
  StartDaemon();
  EXPECT_EQ(NetworkSockets(daemon().process().pid()), 0);
  SKIP_UNLESS_ROOT();
  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 8));
  EXPECT_THAT(As("4001", "4001", {"namespaces"}), Exits(4, "access.admin_group"));
  EXPECT_THAT(As("4001", "4001", {"purge", "--all", "--yes"}), Exits(4, "may not use"));
  EXPECT_THAT(StoreAs("4001", "4001"), Exits(4, "access.group"));
  EXPECT_EQ(worker.Restore(PromptKeys(1, 8)), 8);
}

TEST_P(FaultsAccess, WorkersAndOperatorsHaveAGroupEach) {
  SKIP_UNLESS_ROOT();
  StartDaemon(
      "16MiB",
      "access: {group: 5001, admin_group: 5002}\ntenants: {a: {users: 4001}, b: {users: 4002}}");
  EXPECT_EQ(StoreAs("4001", "5001").code, 0);
  EXPECT_THAT(StoreAs("4001", "5002"), Exits(4, "access.group"));
  EXPECT_THAT(StoreAs("4003", "5001"),
              Exits(4, R"(tenant "default" is not in the daemon's settings)"));
  const Arguments load = {"demo-worker", "load", "cpu", "16"};
  EXPECT_EQ(JsonOf(As("4001", "5001", load))["tokens"], 16);
  EXPECT_EQ(JsonOf(As("4002", "5001", load))["tokens"], 0);

  EXPECT_EQ(As("4001", "5001", {"purge", "--all", "--yes"}).code, 4);
  EXPECT_THAT(As("4009", "5002", {"purge", "--tenant", "a", "--yes"}), Exits(0, "Purged 1 object"));
}

TEST_P(FaultsAccess, TheWorkersSocketHasNoAdminCalls) {
  StartDaemon();
  grpc::ClientContext context;
  v1::GetStatusResponse status;
  EXPECT_EQ(v1::Admin::NewStub(client::OpenChannel(socket()))
                ->GetStatus(&context, {}, &status)
                .error_code(),
            grpc::UNIMPLEMENTED);
}

TEST_P(FaultsAccess, ABoundTenantCannotSimplyBeClaimed) {
  StartDaemon("16MiB",
              fmt::format("tenants:\n  mine: {{users: [{}]}}\n  theirs: {{users: [4001]}}\n"
                          "  secret: {{token: {}}}\n  open:",
                          geteuid(), kToken));
  EXPECT_EQ(Must(TenantFor("", "")), "mine");
  EXPECT_EQ(Must(TenantFor("", kToken)), "secret");
  EXPECT_EQ(Must(TenantFor("secret", kToken)), "secret");
  EXPECT_EQ(Must(TenantFor("open", "")), "open");
  for (const auto& [tenant, token, text] :
       std::vector<std::array<std::string, 3>>{{"theirs", "", "may not use tenant \"theirs\""},
                                               {"theirs", kToken, "may not use tenant \"theirs\""},
                                               {"secret", "", "give its token"},
                                               {"secret", "0123456789abcdeX", "give its token"},
                                               {"", "0123456789abcdeX", "token is no tenant's"},
                                               {"unlisted", "", "not in the daemon's settings"}}) {
    EXPECT_THAT(TenantFor(tenant, token), FailsWith(StatusCode::kPermissionDenied, text));
  }

  RawClient without_ticket(
      socket(), {.name_space = {"m", "1"}, .tenant = "mine", .instance = "i", .chunk_tokens = 16});
  EXPECT_THAT(without_ticket.Attach(
                  [](v1::AttachRequest& request, auto&) { request.clear_descriptor_ticket(); }),
              FailsWith(StatusCode::kPermissionDenied, "no known user"));
  EXPECT_THAT(daemon().process().errors(), Not(HasSubstr("0123456789abcde")));
}

TEST_P(FaultsAccess, ARefusedWorkerHearsWhyAtOnceAndIsLoggedOnce) {
  StartDaemon("16MiB", "tenants: {a: }");
  for (int attempt = 0; attempt < 3; ++attempt) {
    const auto client = Must(Client::Create(
        {.socket = socket(), .name_space = {"m", "1"}, .instance = "i", .chunk_tokens = 16}));
    EXPECT_THAT(client->WaitUntilAttached(std::chrono::hours(1)),
                FailsWith(StatusCode::kPermissionDenied, "name one that is"));
  }
  const std::string log = daemon().process().errors();
  EXPECT_NE(log.find("refused a worker"), log.npos);
  EXPECT_EQ(log.find("refused a worker"), log.rfind("refused a worker"));
}

TEST_P(FaultsAccess, OneClientCannotNameAnothersAttachmentLeaseOrRegion) {
  StartDaemon();
  const auto as = [](const char* tenant) {
    return [tenant](ClientOptions& options) {
      options.tenant = tenant;
      options.instance = "engine";
    };
  };
  Worker victim = NewWorker(kSmallModel, 64, as("a"));
  const std::vector<Key> keys = PromptKeys(1, 8);
  victim.Store(keys);
  const Hit hit = victim.client().Lookup(keys).get();

  Worker memory(backend(), kSmallModel, 64);
  ClientOptions options = memory.kv().Options();
  as("b")(options);
  RawClient other(socket(), options);
  Must(other.Attach());
  v1::Transfer transfer = other.TransferOf(keys, Range(0, 8));
  EXPECT_THAT(other.Release(hit.lease), FailsWith(StatusCode::kNotFound, "lease"));
  EXPECT_THAT(other.Load(transfer, hit.lease), FailsWith(StatusCode::kNotFound, "lease"));
  transfer.mutable_addresses(0)->mutable_slot_buffer()->set_region(2);
  EXPECT_THAT(other.Load(transfer), FailsWith(StatusCode::kOutOfRange, "has 2 regions"));
  // All that an operator can see of the victim: its number, and its namespace's id.
  const v1::Worker seen = Must(Admin().Call(&client::Admin::Stub::ListWorkers)).workers(0);
  for (const Key& guess :
       {Key{static_cast<uint8_t>(seen.id())}, KeyFromHex(seen.namespace_id()).value()}) {
    transfer.set_attachment(std::string(BytesOf(guess)));
    EXPECT_THAT(other.Load(transfer), FailsWith(StatusCode::kNotFound, "attachment is unknown"));
  }
  EXPECT_OK(memory.VerifyUntouched());
  EXPECT_EQ(Holdings().leases(), 1);
}

TEST_P(FaultsAccess, WithAnAdminTokenEveryChangeNeedsIt) {
  StartDaemon("16MiB", fmt::format("access.admin_token: {}", kToken));
  const std::string file = daemon().folder() / "token";
  std::ofstream(file) << "\xEF\xBB\xBF" << kToken << "\r\n";
  for (Arguments command : std::vector<Arguments>{{"purge", "--all", "-y"},
                                                  {"pin", "--all"},
                                                  {"unpin", "--all"},
                                                  {"flush"},
                                                  {"drain"},
                                                  {"resume"},
                                                  {"reload"},
                                                  {"resize", "8MiB"},
                                                  {"quota", "a", "1G"},
                                                  {"log-level", "info"},
                                                  {"detach", "1"}}) {
    EXPECT_THAT(Cli(command), Exits(4, "give its access.admin_token"));
    command.insert(command.end(), {"--token-file", file});
    EXPECT_EQ(Cli(command).code, command[0] == "detach" ? 1 : 0) << command[0];
  }
  EXPECT_EQ(Cli({"status"}).code, 0);
}

TEST_P(FaultsAccess, PlainTcpOnLoopbackOnlyReadsAndItsPortIsNotShared) {
  StartDaemon("16MiB", "tcp: {admin: 0, metrics: 0}");
  EXPECT_GE(NetworkSockets(daemon().process().pid()), 2);
  EXPECT_THAT(Remote("kvdepot --address $admin status"), Exits(0, "ready"));
  EXPECT_THAT(Remote("kvdepot --address $admin drain"), Exits(4, "can only read"));
  const std::string second = "kvdepotd --socket second.sock --host-pool-size 1MiB ";
  EXPECT_THAT(Remote(second + "--tcp-admin $admin"), Exits(1, "tcp.admin: cannot listen"));
  EXPECT_THAT(Remote(second + "--tcp-metrics $metrics"), Exits(1, "Address already in use"));
}

TEST_P(FaultsAccess, TlsWithATokenAdmitsOnlyItsHolders) {
  StartWithSecrets("token_file: tcp.token");
  const std::string cli = "kvdepot --address $admin --ca ca.crt ";
  for (const char* read : {"status", "workers", "namespaces", "config show", "doctor", "events"}) {
    EXPECT_THAT(Remote(cli + read), Exits(4, "the token is missing or wrong"));
  }
  EXPECT_EQ(Remote(cli + "status --token-file batch.token").code, 4);
  EXPECT_THAT(Remote(cli + "status --token-file tcp.token"), Exits(0, "ready"));
  EXPECT_THAT(Remote(cli + "flush --token-file tcp.token"), Exits(4, "access.admin_token"));
  EXPECT_EQ(Remote(cli + "flush --token-file admin.token").code, 0);
  EXPECT_EQ(Remote("kvdepot --address $admin status --token-file tcp.token").code, 3);

  const std::string curl = "$curl --cacert ca.crt -w %{http_code} https://$metrics";
  EXPECT_THAT(Remote(curl + "/metrics"), Exits(0, "tcp.token\n401"));
  EXPECT_THAT(Remote(curl + R"x(/metrics -H "Authorization: Bearer $(cat tcp.token)")x"),
              Exits(0, "kvdepot_ready 1"));
  EXPECT_THAT(Remote(curl + "/readyz"), Exits(0, "ready\n200"));
  EXPECT_NE(Remote("$curl http://$metrics/readyz").code, 0);
}

TEST_P(FaultsAccess, TlsWithAClientAuthorityAdmitsOnlyThoseItHasSigned) {
  StartWithSecrets("client_ca: ca.crt");
  const auto codes = [&](const std::string& name) {
    const std::string key =
        name.empty() ? "" : fmt::format("--key {0}.key --cert{{}} {0}.crt", name);
    return std::pair(Remote("kvdepot --address $admin --ca ca.crt status " +
                            fmt::format(fmt::runtime(key), "ificate"))
                             .code == 0,
                     Remote("$curl -f --cacert ca.crt https://$metrics/metrics " +
                            fmt::format(fmt::runtime(key), ""))
                             .code == 0);
  };
  EXPECT_EQ(codes("client"), std::pair(true, true));
  EXPECT_EQ(codes("stranger"), std::pair(false, false));
  EXPECT_EQ(codes(""), std::pair(false, false));

  const std::string check = "kvdepotd --tcp-certificate tls.crt ";
  EXPECT_THAT(Remote(check + "--tcp-key client.key"),
              Exits(2, "give the private key of tcp.certificate"));
  EXPECT_THAT(Remote(check + "--tcp-key tls.key --tcp-admin :0"), Exits(2, "is beyond loopback"));
}

}  // namespace
}  // namespace kvdepot::test
