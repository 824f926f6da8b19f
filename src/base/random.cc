#include "base/random.h"

#include <fmt/core.h>
#include <sys/random.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

namespace plait {

Random& SystemRandom() {
  struct Kernel final : Random {
    std::string Bytes(std::size_t count) override {
      std::string bytes(count, '\0');
      for (std::size_t filled = 0; filled < count;) {
        const ssize_t got = getrandom(&bytes[filled], count - filled, 0);
        if (got > 0) {
          filled += static_cast<std::size_t>(got);
        } else if (errno != EINTR) {
          // Only a kernel older than 3.17 gets here, and guessable secrets are worse than no job.
          std::perror("plait: getrandom");
          std::abort();
        }
      }
      return bytes;
    }
  };
  static Random* const random = new Kernel;  // Threads may outlive static destructors.
  return *random;
}

std::string Hex(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

}  // namespace plait
