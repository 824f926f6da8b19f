// The ordered stream between a client and one worker, as each of them sees it. Every call, in
// either direction, is made on that side's scheduler, and none calls back before it returns.
#pragma once

#include "remote/protocol/messages.h"

namespace plait::eager {

// Destroying it breaks it, which its events may do.
class Stream {
 public:
  class Events {
   public:
    virtual void OnWritable() = 0;
    virtual void OnReply(Reply reply) = 0;
    // The answer to a ping, or what the worker had against it.
    virtual void OnPong(const Status& status) = 0;
    // The last event. It is kUnavailable if trying again could help.
    virtual void OnBroken(const Status& cause) = 0;

   protected:
    ~Events() = default;
  };

  virtual ~Stream() = default;
  virtual bool writable() const = 0;
  virtual void Write(Request request) = 0;
  // Goes outside the stream, and so waits behind nothing.
  virtual void Ping(std::uint64_t context) = 0;
};

class Dialer {
 public:
  virtual ~Dialer() = default;
  // The stream is writable from the start.
  virtual std::unique_ptr<Stream> Dial(const std::string& address, Stream::Events& events) = 0;
  // Something waits for an event, though no thread does.
  virtual void Hurry() {}

  // Not on the scheduler: lends this thread to the streams for a moment, or until `done`.
  virtual void Help(const std::atomic<bool>& /*done*/, TimePoint /*until*/) {}
};

// The worker's end.
class ReplyWriter {
 public:
  virtual void Write(Reply reply) = 0;
  // After the replies so far. Nothing follows.
  virtual void End(const Status& status) = 0;

 protected:
  ~ReplyWriter() = default;
};

}  // namespace plait::eager
