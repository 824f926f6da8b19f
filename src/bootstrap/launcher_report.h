// `plait run` passes on the exit code of the first rank that failed. A rank that only failed
// because of that one can be quicker to exit, so it tells the launcher that it is not the cause.
// And a rank tells it when it is in a job that newcomers can join, or has dropped a silent rank.
#pragma once

namespace plait {

// Holds "NAME RANK": the launcher's abstract datagram socket, and what to send to it.
inline constexpr const char* kReportVariable = "PLAIT_RUN_REPORT";

// These follow the rank, and the second is followed by a pid.
inline constexpr char kAdmittedMark = '+';
inline constexpr char kDroppedMark = '-';

// These do nothing under another launcher.
void ReportFailureOfAnotherRank();
void ReportAdmission();
void ReportDropped(int pid);

}  // namespace plait
