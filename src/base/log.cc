#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <atomic>

namespace plait {
namespace {

std::atomic<LogLevel> threshold{LogLevel::kWarning};  // Publishes nothing.

// Outside spdlog's registry, which belongs to the program, and never destroyed.
spdlog::logger& Logger() {
  static spdlog::logger* const logger = [] {
    auto* made = new spdlog::logger("plait", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("[plait %H:%M:%S.%e %l] %v");
    made->set_level(spdlog::level::debug);
    return made;
  }();
  return *logger;
}

}  // namespace

void SetLogLevel(LogLevel level) { threshold.store(level, std::memory_order_relaxed); }

bool LogEnabled(LogLevel level) { return level >= threshold.load(std::memory_order_relaxed); }

void LogLine(LogLevel level, std::string_view line) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err, spdlog::level::off};
  Logger().log(kLevels.at(static_cast<std::size_t>(level)),
               spdlog::string_view_t(line.data(), line.size()));
}

}  // namespace plait
