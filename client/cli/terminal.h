#pragma once

#include <absl/time/time.h>

#include <cstddef>

namespace kvdepot::cli {

struct ScreenSize {
  size_t columns = 80;
  size_t rows = 24;
};

// The size of standard output, if that is a terminal which reports one.
ScreenSize GetScreenSize();

// While it lives, keys are read as they are pressed, and not echoed. It does nothing unless
// standard input is this job's terminal. There may be only one.
class Keyboard {
 public:
  Keyboard();
  Keyboard(const Keyboard&) = delete;
  Keyboard& operator=(const Keyboard&) = delete;
  ~Keyboard();

  bool is_present() const { return is_present_; }
  // Waits so long. Returns early, with true, if q is pressed.
  bool AwaitQuit(absl::Duration time) const;

 private:
  bool is_present_ = false;
};

}  // namespace kvdepot::cli
