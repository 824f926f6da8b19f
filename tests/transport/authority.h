// Certificates that tests make with the openssl command.
#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "base/random.h"
#include "transport/tls/tls.h"

namespace plait {

class Authority {
 public:
  explicit Authority(const std::string& name)
      : folder_(testing::TempDir() + "plait-" + Hex(SystemRandom().Bytes(8))) {
    std::filesystem::create_directory(folder_);
    Openssl(fmt::format("req -x509 {} -subj /CN={} -keyout ca.key -out ca.pem", kNewKey, name));
  }
  Authority(const Authority&) = delete;
  ~Authority() { std::filesystem::remove_all(folder_); }

  Tls::Files Sign(const std::string& name, int days = 1) const {
    Openssl(fmt::format("req {0} -subj /CN={1} -keyout {1}.key -out request", kNewKey, name));
    Openssl(fmt::format("x509 -req -in request -CA ca.pem -CAkey ca.key -days {} -out {}.pem", days,
                        name));
    return {folder_ + "/ca.pem", fmt::format("{}/{}.pem", folder_, name),
            fmt::format("{}/{}.key", folder_, name)};
  }

 private:
  static constexpr const char* kNewKey = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

  void Openssl(const std::string& words) const {
    EXPECT_EQ(std::system(fmt::format("cd '{}' && openssl {} 2>/dev/null", folder_, words).c_str()),
              0);
  }

  const std::string folder_;
};

}  // namespace plait
