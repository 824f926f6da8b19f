// Passes on one output stream of a rank, a whole line at a time and with a prefix.
#pragma once

#include <string>

#include "base/fd.h"

namespace plait::cli {

class OutputRelay {
 public:
  // `pipe` must not block.
  OutputRelay(Fd pipe, int destination, std::string prefix)
      : pipe_(std::move(pipe)), destination_(destination), prefix_(std::move(prefix)) {}

  int fd() const { return pipe_.get(); }  // -1 once the stream has ended.

  // Reads once, and returns whether there was anything.
  bool Pump();
  // Passes on all that is there, an unfinished last line included.
  void Drain();

  // Whether whoever read the destination has gone.
  bool broken() const { return broken_; }

 private:
  void Emit(bool unfinished_too);

  Fd pipe_;
  int destination_;
  std::string prefix_;
  std::string pending_;
  bool mid_line_ = false;
  bool broken_ = false;
};

}  // namespace plait::cli
