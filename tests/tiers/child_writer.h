#pragma once

#include <span>

namespace kvdepot::test::stores {

// The main function of a process that writes to a disk tier until it is killed, for the arguments
// after --child-writer.
int RunChildWriter(std::span<char*> arguments);

}  // namespace kvdepot::test::stores
