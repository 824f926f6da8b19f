// `plait run` passes on the exit code of the first rank that failed. A rank that only failed
// because of that one can be quicker to exit, so it tells the launcher that it is not the cause.
#pragma once

namespace plait {

// Holds "NAME RANK": the launcher's abstract datagram socket, and what to send to it.
inline constexpr const char* kReportVariable = "PLAIT_RUN_REPORT";

// Does nothing under another launcher.
void ReportFailureOfAnotherRank();

}  // namespace plait
