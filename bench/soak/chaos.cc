#include "bench/soak/chaos.h"

#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include <csignal>
#include <fstream>
#include <map>
#include <random>

#include "bench/median.h"
#include "bench/soak/canaries.h"
#include "bench/soak/scoreboard.h"
#include "client/cpp/admin.h"
#include "client/harness/memory_folder.h"
#include "client/harness/private_daemon.h"
#include "client/harness/stopwatch.h"
#include "client/harness/worker_memory.h"
#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

using harness::Process;

constexpr absl::Duration kHang = absl::Seconds(60);

// The daemon is restarted only in the first half. The last one has time to warm up, and its memory
// in the last third can then show a leak.
class Chaos {
 public:
  explicit Chaos(const SoakOptions& options)
      : options_(options), random_(options.seed), workers_(options.workers) {}

  absl::StatusOr<SoakResult> Run() {
    KVD_RETURN_IF_ERROR(SetUp());
    const harness::Stopwatch watch;
    absl::Status verdict;
    for (absl::Time next_fault = absl::Now(); verdict.ok() && Share(watch) < 1;) {
      absl::SleepFor(absl::Milliseconds(10));
      Thaw(absl::Now());
      verdict = CheckAlive();
      if (Share(watch) >= 2.0 / 3) Sample();
      if (!verdict.ok() || absl::Now() < next_fault) continue;
      verdict = Harm(/*may_restart=*/Share(watch) < 0.5);
      // A GPU's processes take seconds to start.
      next_fault = absl::Now() + absl::Milliseconds(Below(on_gpu_ ? 1600 : 1000));
    }
    if (verdict.ok()) verdict = WindDown();
    if (verdict.ok()) verdict = CheckFlat();
    if (board_->wrong_bytes > 0) {
      verdict = absl::DataLossError(fmt::format("{} bytes were wrong", board_->wrong_bytes.load()));
    }
    return SoakResult{Figures(), verdict};
  }

 private:
  struct Worker {
    std::unique_ptr<Process> process;
    uint64_t loads = 0;
    absl::Time last_load = absl::Now();  // Of any of its lives.
  };

  uint64_t Below(uint64_t end) { return random_() % end; }

  uint64_t operations() const { return board_->loads + board_->stores; }

  // Of the run that has been done.
  double Share(const harness::Stopwatch& watch) const {
    const double of_time = watch.seconds() / options_.seconds;
    if (options_.operations == 0) return of_time;
    return std::min(of_time,
                    static_cast<double>(operations()) / static_cast<double>(options_.operations));
  }

  absl::Status SetUp() {
    KVD_ASSIGN_OR_RETURN(const harness::Backend backend, harness::ChooseBackend(options_.backend));
    on_gpu_ = backend == harness::Backend::kCuda;
    if (!options_.no_cluster) {
      KVD_ASSIGN_OR_RETURN(cluster_, SoakCluster::Start(options_.cluster));
    }
    KVD_ASSIGN_OR_RETURN(daemon_, harness::PrivateDaemon::Create(""));
    KVD_ASSIGN_OR_RETURN(board_, Scoreboard::Open(daemon_->folder() / "scoreboard"));
    KVD_RETURN_IF_ERROR(StartDaemon());
    KVD_ASSIGN_OR_RETURN(canaries_, Canaries::Create(daemon_->socket(), random_()));
    for (size_t i = 0; i < workers_.size(); ++i) KVD_RETURN_IF_ERROR(StartWorker(i));
    return absl::OkStatus();
  }

  // Each life has other settings, and reads what the ones before have stored.
  absl::Status StartDaemon() {
    const bool caches = Below(3) > 0;
    const bool encodes = Below(2) > 0;
    const char* const path =
        caches && !on_gpu_ ? "staged" : std::array{"auto", "direct", "staged"}.at(Below(3));
    // A pool that has missed a purge learns of it only from the cluster or a disk folder.
    has_pool_path_ = Below(8) > 0;
    disk_folders_ = std::array{"a", "a, b", "c, b, a"}.at(Below(3));
    lasting_settings_ = fmt::format(
        "host_pool: {{size: {}MiB, segment_size: 2MiB{}}}\ngpu_pool.cache_size: {}\n"
        "transfer: {{path: {}, codec: {}}}\ndisk: {{path: [{}], size: {}MiB}}\n"
        "{}\n{}\nflush_timeout: 1s\n",
        Below(4) == 0 ? 3 : 4, has_pool_path_ ? ", path: " + pool_.path().string() : "",
        caches ? "1MiB" : "0", path, encodes ? "lossless" : "none", disk_folders_, 6 + 5 * Below(3),
        cluster_ ? cluster_->setting() : "",
        options_.encrypt ? "encryption.key: " + std::string(32, 'k') : "");
    WriteSettings();
    KVD_RETURN_IF_ERROR(daemon_->Start());
    const std::string log = daemon_->process().errors();
    cold_starts_ += log.find("cold start") == std::string::npos ? 0 : 1;
    return absl::OkStatus();
  }

  // A change of its users makes a tenant's workers attach again.
  void WriteSettings() {
    std::ofstream(daemon_->folder() / "settings.yaml")
        << lasting_settings_
        << fmt::format(
               "lease_time: {}ms\ntenants: {{a: {{quota: {}MiB, disk_quota: {}MiB}}, "
               "b: {{users: [{}, {}]}}, {}: {{max_age: {}}}}}\n",
               300 + Below(400), 1 + Below(4), 2 + Below(16), geteuid(), geteuid() + 1 + Below(2),
               Canaries::kExpiringTenant, absl::FormatDuration(Canaries::kMaxAge));
  }

  absl::Status Reload() {
    Thaw(absl::InfiniteFuture());
    ++faults_["reloaded"];
    WriteSettings();
    return client::Admin({.socket = daemon_->socket()})
        .Call(&client::Admin::Stub::Reload, {}, absl::ToChronoSeconds(kHang))
        .status();
  }

  // A frozen worker's lease may outlast the call, and the next one then finishes the work.
  absl::Status Resize() {
    if (frozen_.erase(&daemon_->process()) > 0) daemon_->process().Signal(SIGCONT);
    ++faults_["resized"];
    v1::ResizeRequest request;
    request.set_size(fmt::format("{}KiB", 2048 + 512 * Below(9)));
    const absl::Status status =
        client::Admin({.socket = daemon_->socket()})
            .Stream(
                &client::Admin::Stub::Resize, request, [](const v1::Progress&) { return true; },
                std::chrono::seconds(1));
    return absl::IsDeadlineExceeded(status) || absl::IsAborted(status) ? absl::OkStatus() : status;
  }

  absl::Status StartWorker(size_t index) {
    KVD_ASSIGN_OR_RETURN(workers_[index].process,
                         Process::Start({harness::ProgramPath("kvdepot-bench"), "soak-worker",
                                         on_gpu_ ? "cuda" : "cpu", daemon_->socket(),
                                         daemon_->folder() / "scoreboard", std::to_string(index),
                                         std::to_string(random_())}));
    return absl::OkStatus();
  }

  absl::Status Harm(bool may_restart) {
    KVD_RETURN_IF_ERROR(CheckCounters());
    if (frozen_.empty()) KVD_RETURN_IF_ERROR(canaries_->Check());
    if (!may_restart && !has_used_buffers_ && Below(2) == 0) return Purge(may_restart);
    const size_t index = Below(workers_.size());
    const uint64_t dice = Below(!cluster_ ? 16 : cluster_->helper() == nullptr ? 20 : 23);
    if (dice < 4)
      return Kill("worker_killed", *workers_[index].process, [&] { return StartWorker(index); });
    if (dice < 5) return Reload();
    if (dice < 7) return Resize();
    if (dice < 9) return Freeze("worker_frozen", *workers_[index].process);
    if (dice < 10) return Purge(may_restart);
    if (dice < 13 || (dice < 16 && !may_restart))
      return Freeze("daemon_frozen", daemon_->process());
    if (dice < 15) return Kill("daemon_killed", daemon_->process(), [&] { return StartDaemon(); });
    if (dice < 16) {
      ++faults_["daemon_stopped"];
      KVD_RETURN_IF_ERROR(StopDaemon());
      return StartDaemon();
    }
    if (dice < 18) return Freeze("cluster_frozen", cluster_->process());
    if (dice < 20)
      return Kill("cluster_killed", cluster_->process(), [&] { return cluster_->Restart(); });
    PrivateHelper& helper = *cluster_->helper();
    if (dice < 21) return Freeze("helper_frozen", helper.process());
    return Kill("helper_killed", helper.process(), [&] { return helper.Restart(); });
  }

  absl::Status Kill(const char* fault, Process& process,
                    absl::FunctionRef<absl::Status()> restart) {
    ++faults_[fault];
    frozen_.erase(&process);
    process.Signal(SIGKILL);
    return restart();
  }

  absl::Status Freeze(const char* fault, Process& process) {
    ++faults_[fault];
    process.Signal(SIGSTOP);
    frozen_[&process] = absl::Now() + absl::Milliseconds(Below(Below(1500) + 1));
    return absl::OkStatus();
  }

  void Thaw(absl::Time now) {
    std::erase_if(frozen_, [now](const auto& frozen) {
      if (frozen.second <= now) frozen.first->Signal(SIGCONT);
      return frozen.second <= now;
    });
  }

  template <typename Request>
  absl::Status Await(client::Admin::Streaming<Request, v1::Progress> method,
                     const Request& request) {
    return client::Admin({.socket = daemon_->socket()})
        .Stream(
            method, request, [](const v1::Progress&) { return true; },
            absl::ToChronoMilliseconds(kHang));
  }

  // The workers would soon overwrite the canaries in every tier, so half of the purges come while
  // they are frozen. A kill then shows what the purge has left for the next daemon.
  absl::Status Purge(bool may_restart) {
    Thaw(absl::InfiniteFuture());
    const bool is_quiet = Below(2) == 0;
    for (size_t i = 0; is_quiet && i < workers_.size(); ++i) {
      workers_[i].process->Signal(SIGSTOP);
      frozen_[workers_[i].process.get()] = absl::Now();
    }
    KVD_RETURN_IF_ERROR(canaries_->Plant());
    Await(&client::Admin::Stub::Flush, {}).IgnoreError();

    // The first erasure touches all of the disk tier's fixed buffers, which is no leak. So the last
    // daemon erases everything, and its memory is watched from then on.
    const bool uses_buffers = !may_restart && !has_used_buffers_;
    v1::PurgeRequest request = canaries_->RandomPurge();
    if (uses_buffers) {
      request.Clear();
      request.mutable_selection()->set_all(true);
      request.set_erase(true);
    }
    const absl::Status status = Await(&client::Admin::Stub::Purge, request);
    if (absl::IsDeadlineExceeded(status)) return absl::InternalError("a purge hung");
    // It rightly fails while the cluster is down, or a resize is unfinished.
    ++faults_[status.ok() ? "purged" : "purge_failed"];
    if (status.ok() && uses_buffers) {
      has_used_buffers_ = true;
      private_bytes_.clear();
    }
    if (status.ok()) {
      std::vector<std::filesystem::path> folders;
      if (has_pool_path_) folders.push_back(pool_.path());
      for (const absl::string_view name : absl::StrSplit(disk_folders_, ", ")) {
        folders.push_back(daemon_->folder() / std::string(name));
      }
      KVD_RETURN_IF_ERROR(canaries_->OnPurged(request, folders, cluster_.get()));
    }
    KVD_RETURN_IF_ERROR(canaries_->Check());
    if (!is_quiet || !may_restart) return absl::OkStatus();
    KVD_RETURN_IF_ERROR(Kill("daemon_killed", daemon_->process(), [&] { return StartDaemon(); }));
    KVD_RETURN_IF_ERROR(canaries_->Plant());
    return canaries_->Check();
  }

  absl::Status CheckCounters(const v1::GetStatusResponse& status) {
    for (const v1::TierStatus& tier : status.tiers()) {
      uint64_t dropped = 0;
      for (const v1::DroppedObjects& some : tier.dropped()) dropped += some.objects();
      if (dropped != tier.dropped_objects() ||
          tier.offered_objects() !=
              tier.written_objects() + tier.present_objects() + tier.queued_objects() + dropped) {
        return absl::InternalError("a tier's counters do not add up: " + tier.ShortDebugString());
      }
      ++counter_checks_;
      read_bytes_[tier.name()] = std::max(read_bytes_[tier.name()], tier.read_bytes());
    }
    return absl::OkStatus();
  }

  // Before each fault, so that every life of the daemon is checked.
  absl::Status CheckCounters() {
    if (frozen_.contains(&daemon_->process())) return absl::OkStatus();
    KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, daemon_->GetStatus());
    return CheckCounters(status);
  }

  absl::Status StopDaemon() {
    frozen_.erase(&daemon_->process());
    daemon_->process().Signal(SIGTERM);
    daemon_->process().Signal(SIGCONT);
    return daemon_->process().Wait(kHang) == 0
               ? absl::OkStatus()
               : Blame("the daemon did not stop cleanly", daemon_->process());
  }

  static absl::Status Blame(const std::string& what, const Process& process) {
    const std::string log = process.errors();
    return absl::InternalError(what + ". It last wrote:\n" +
                               log.substr(log.size() - std::min<size_t>(log.size(), 2000)));
  }

  absl::Status CheckAlive() {
    if (daemon_->process().Wait({})) return Blame("the daemon has died", daemon_->process());
    for (size_t i = 0; i < workers_.size(); ++i) {
      Worker& worker = workers_[i];
      if (worker.process->Wait({}))
        return Blame(fmt::format("worker {} has died", i), *worker.process);
      if (std::exchange(worker.loads, board_->loads_of.at(i)) != worker.loads)
        worker.last_load = absl::Now();
      if (absl::Now() > worker.last_load + kHang) {
        return Blame(fmt::format("worker {} has loaded nothing for a minute", i), *worker.process);
      }
    }
    return absl::OkStatus();
  }

  void Sample() {
    const Process::Usage usage = daemon_->process().usage();
    private_bytes_.push_back(static_cast<double>(usage.private_bytes));
    descriptors_.push_back(static_cast<double>(usage.descriptors));
  }

  absl::Status WindDown() {
    Thaw(absl::InfiniteFuture());
    workers_.clear();
    canary_figures_ = std::exchange(canaries_, nullptr)->Figures();
    for (const absl::Time deadline = absl::Now() + kHang;; absl::SleepFor(absl::Milliseconds(10))) {
      KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, daemon_->GetStatus());
      KVD_RETURN_IF_ERROR(CheckCounters(status));
      uint64_t queued = 0;
      for (const v1::TierStatus& tier : status.tiers()) queued += tier.queued_objects();
      const v1::Holdings& held = status.holdings();
      if (held.workers() + held.mapped_bytes() + held.in_use_objects() + held.leases() +
              held.pending_transfers() + queued ==
          0) {
        return StopDaemon();
      }
      if (absl::Now() > deadline) {
        return absl::InternalError(fmt::format(
            "with no workers, the daemon still has {} and {} objects queued for its tiers",
            held.ShortDebugString(), queued));
      }
    }
  }

  // The medians of the first and of the last quarter.
  static std::array<uint64_t, 2> Trend(const std::vector<double>& samples) {
    if (samples.empty()) return {};
    const auto quarter = (std::ssize(samples) + 3) / 4;
    return {static_cast<uint64_t>(Median({samples.begin(), samples.begin() + quarter})),
            static_cast<uint64_t>(Median({samples.end() - quarter, samples.end()}))};
  }

  absl::Status CheckFlat() const {
    // In under a minute or so, a daemon's warming up looks like a leak.
    constexpr size_t kFewestSamples = 5000;
    if (descriptors_.size() < kFewestSamples) return absl::OkStatus();
    const auto [first_bytes, last_bytes] = Trend(private_bytes_);
    const auto [first_descriptors, last_descriptors] = Trend(descriptors_);
    if (last_bytes <= first_bytes + 8 * kMiB && last_descriptors <= first_descriptors + 16) {
      return absl::OkStatus();
    }
    return absl::InternalError("the daemon's memory or descriptors kept growing");
  }

  nlohmann::ordered_json Figures() const {
    uint64_t faults = 0;
    for (const auto& [name, count] : faults_) faults += count;
    return {{"backend", on_gpu_ ? "cuda" : "cpu"},
            {"seed", options_.seed},
            {"operations", operations()},
            {"loads", board_->loads.load()},
            {"failed_loads", board_->failed_loads.load()},
            {"cancelled_loads", board_->cancelled_loads.load()},
            {"faults", faults},
            {"faults_by_kind", faults_},
            {"cold_starts", cold_starts_},
            {"tier_counter_checks", counter_checks_},
            {"most_read_by_one_daemon", read_bytes_},
            {"canaries", canary_figures_},
            {"checked_bytes", board_->checked_bytes.load()},
            {"wrong_bytes", board_->wrong_bytes.load()},
            {"daemon_private_bytes", Trend(private_bytes_)},
            {"daemon_descriptors", Trend(descriptors_)}};
  }

  const SoakOptions options_;
  std::mt19937_64 random_;
  bool on_gpu_ = false;
  std::unique_ptr<SoakCluster> cluster_;
  harness::MemoryFolder pool_;
  std::string lasting_settings_;  // Those that only a restart changes.
  bool has_pool_path_ = false;
  const char* disk_folders_ = "";
  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::shared_ptr<Scoreboard> board_;
  std::vector<Worker> workers_;
  std::unique_ptr<Canaries> canaries_;
  nlohmann::ordered_json canary_figures_;

  std::map<Process*, absl::Time> frozen_;  // Until then.
  std::map<std::string, uint64_t> faults_;
  uint64_t counter_checks_ = 0;
  std::map<std::string, uint64_t> read_bytes_;  // By tier.
  uint64_t cold_starts_ = 0;                    // A surviving pool could not be used.
  bool has_used_buffers_ = false;
  std::vector<double> private_bytes_;
  std::vector<double> descriptors_;
};

}  // namespace

absl::StatusOr<SoakResult> Soak(const SoakOptions& options) { return Chaos(options).Run(); }

}  // namespace kvdepot::bench
