#include "bench/soak/scoreboard.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "common/status.h"
#include "common/unique_fd.h"

namespace kvdepot::bench {

absl::StatusOr<std::shared_ptr<Scoreboard>> Scoreboard::Open(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (file.get() < 0 || ftruncate(file.get(), sizeof(Scoreboard)) != 0) {
    return SystemError("cannot make the scoreboard");
  }
  void* const start =
      mmap(nullptr, sizeof(Scoreboard), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return SystemError("cannot map the scoreboard");
  return std::shared_ptr<Scoreboard>(static_cast<Scoreboard*>(start),
                                     [](Scoreboard* board) { munmap(board, sizeof(Scoreboard)); });
}

}  // namespace kvdepot::bench
