#include "client/harness/process.h"

#include <absl/time/clock.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <ctime>
#include <fstream>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::harness {
namespace {

UniqueFd OpenLog() {
  UniqueFd log(memfd_create("output", MFD_CLOEXEC));
  fcntl(log.get(), F_SETFL, O_APPEND);
  return log;
}

std::string ReadAll(const UniqueFd& file) {
  std::string text(std::max<off_t>(lseek(file.get(), 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

// A line of a process's status, such as "VmData: 1024 kB". 0 if there is none.
uint64_t StatedBytes(const std::filesystem::path& proc, std::string_view label) {
  std::ifstream status(proc / "status");
  for (std::string word; status >> word && word != label;) {
  }
  uint64_t kib = 0;
  status >> kib;
  return kib * kKiB;
}

}  // namespace

std::string ProgramPath(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

absl::StatusOr<std::unique_ptr<Process>> Process::Start(const std::vector<std::string>& arguments,
                                                        Input input) {
  if (access(arguments.front().c_str(), X_OK) != 0) {
    return SystemError("cannot run " + Quote(arguments.front()));
  }
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = const_cast<char*>(arguments[i].c_str());

  std::unique_ptr<Process> process(new Process);
  process->output_ = OpenLog();
  process->errors_ = OpenLog();
  const pid_t pid = fork();
  if (pid < 0) return SystemError("cannot start " + Quote(arguments.front()));
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (input == Input::kNone) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(process->output_.get(), STDOUT_FILENO);
    dup2(process->errors_.get(), STDERR_FILENO);
    execv(argv.front(), argv.data());
    _exit(127);
  }
  process->pid_ = pid;
  return process;
}

Process::~Process() {
  Signal(SIGKILL);
  Wait(absl::InfiniteDuration());
}

void Process::Signal(int signal) const {
  if (pid_ > 0 && !exit_code_) kill(pid_, signal);
}

std::optional<int> Process::Wait(absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  while (pid_ > 0 && !exit_code_) {
    int status = 0;
    if (waitpid(pid_, &status, WNOHANG) != 0) {
      exit_code_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    } else if (absl::Now() < deadline) {
      absl::SleepFor(absl::Milliseconds(2));
    } else {
      break;
    }
  }
  return exit_code_;
}

Process::Usage Process::usage() const {
  const std::filesystem::path proc = fmt::format("/proc/{}", pid_);
  uint64_t size = 0;
  uint64_t resident = 0;
  uint64_t shared = 0;
  std::ifstream(proc / "statm") >> size >> resident >> shared;
  std::error_code ended;
  const std::filesystem::directory_iterator descriptors(proc / "fd", ended);
  timespec spent{};
  if (clockid_t clock = 0; clock_getcpuclockid(pid_, &clock) == 0) clock_gettime(clock, &spent);
  return {.private_bytes = (resident - shared) * sysconf(_SC_PAGESIZE),
          .peak_bytes = StatedBytes(proc, "VmHWM:"),
          .data_bytes = StatedBytes(proc, "VmData:"),
          .descriptors = static_cast<uint64_t>(std::distance(descriptors, {})),
          .processor_seconds = absl::ToDoubleSeconds(absl::DurationFromTimespec(spent))};
}

std::string Process::output() const { return ReadAll(output_); }

std::string Process::errors() const { return ReadAll(errors_); }

}  // namespace kvdepot::harness
