#include "client/cli/terminal.h"

#include <absl/time/clock.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>

namespace kvdepot::cli {
namespace {

termios usual_modes{};  // A signal handler needs them.

void RestoreModes() { tcsetattr(STDIN_FILENO, TCSANOW, &usual_modes); }

void RestoreModesAndDie(int signal) {
  RestoreModes();
  (void)std::signal(signal, SIG_DFL);
  (void)std::raise(signal);
}

}  // namespace

ScreenSize GetScreenSize() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) return {};
  return {size.ws_col, size.ws_row};
}

Keyboard::Keyboard()
    : is_present_(tcgetpgrp(STDIN_FILENO) == getpgrp() &&
                  tcgetattr(STDIN_FILENO, &usual_modes) == 0) {
  if (!is_present_) return;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE})
    (void)std::signal(signal, RestoreModesAndDie);
  termios modes = usual_modes;
  modes.c_lflag &= ~(ICANON | ECHO);
  modes.c_cc[VMIN] = 1;
  tcsetattr(STDIN_FILENO, TCSANOW, &modes);
}

Keyboard::~Keyboard() {
  if (is_present_) RestoreModes();
}

bool Keyboard::AwaitQuit(absl::Duration time) const {
  for (const absl::Time end = absl::Now() + time; absl::Now() < end;) {
    pollfd input{.fd = is_present_ ? STDIN_FILENO : -1, .events = POLLIN};
    const timespec left = absl::ToTimespec(std::max(end - absl::Now(), absl::ZeroDuration()));
    if (ppoll(&input, 1, &left, nullptr) <= 0) continue;
    if (char key = 0; read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q') return true;
  }
  return false;
}

}  // namespace kvdepot::cli
