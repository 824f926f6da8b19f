// `plait bench`: times a collective at several sizes.
#pragma once

#include <string>
#include <vector>

#include "plait/status.h"

namespace plait::cli {

struct BenchOptions {
  std::vector<std::string> collectives;
  std::vector<std::string> sizes = {"8", "4K", "64K", "1M", "16M", "128M"};
  std::string algorithm = "auto";
  std::string compress = "none";
  double seconds = 0.25;
  bool mapped = false;
  bool rewrite = false;
  bool json = false;
};

const std::vector<std::string>& BenchCollectives();

// Checks the options and the settings, so that a mistake is reported once and not by every rank.
Status CheckBench(const BenchOptions& options);

// One rank's part. Rank 0 prints.
Status RunBench(const BenchOptions& options);

}  // namespace plait::cli
