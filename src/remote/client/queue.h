// A client's side of one worker: the stream, what waits to be written to it, what waits for an
// answer, and whether the worker is alive.
//
// An item is written at once if the stream can take it. Otherwise it joins a batch, which goes as
// soon as that can. So batches grow with the load, and nothing waits for one to fill.
#pragma once

#include <deque>
#include <unordered_map>

#include "remote/client/op.h"
#include "remote/protocol/stream.h"

namespace plait::eager {

// Lives on the client's scheduler.
class Queue final : Stream::Events {
 public:
  class Events {
   public:
    // An error refuses the worker.
    virtual Status OnWelcome(Queue& queue) = 0;
    // The final entry of the op's part. An error says that it breaks the protocol.
    virtual Status OnEntry(Queue& queue, const OpPtr& op, Entry& entry) = 0;
    virtual void OnBrokenLink(Queue& queue, const BrokenLink& link) = 0;
    // All that was outstanding is lost.
    virtual void OnLost(Queue& queue) = 0;

   protected:
    ~Events() = default;
  };

  struct Terms {
    Scheduler& scheduler;
    Dialer& dialer;
    Events& events;
    Opening opening;
    Duration peer_timeout;
  };

  Queue(const Terms& terms, int number, std::string task);

  // Says where the worker is, unless it is up.
  void Move(const std::string& address);
  // Opens a new context, unless that is under way. `done` may be empty.
  void Connect(std::function<void(const Status&)> done);
  void Close(const Status& why);

  // These need up().
  // Gives the item's position. It goes with the next Flush.
  std::uint64_t Push(Item item, OpPtr op = nullptr, std::size_t bytes = 0);
  void Flush();
  // Null once it has been written.
  Item* Unsent(std::uint64_t position);
  // An item that has not been written never will be.
  void GiveUp(std::uint64_t position, std::uint64_t id);
  std::uint64_t NextView() { return ++terms_.opening.view; }

  bool up() const { return up_; }
  // Whether it may be worth connecting again now, and waiting for that.
  bool worth_a_look() const;
  // Why it is not up, or why the context before this one ended.
  const Status& loss() const { return loss_; }
  // What was made in another generation is gone.
  std::uint64_t generation() const { return generation_; }
  int number() const { return number_; }
  const std::string& task() const { return task_; }
  const std::string& address() const { return address_; }
  const Welcome& welcome() const { return welcome_; }
  std::uint64_t incarnation() const { return welcome_.endpoint.incarnation; }
  // The bytes that the worker lets this client have outstanding.
  std::size_t window() const { return window_; }
  // What a value counts for against that while its size is unknown.
  std::size_t unknown_bytes() const { return window_ / 32; }
  // /job:ps/task:0 (host b, pid 4411)
  std::string Describe() const;

  // For the client to keep.
  std::size_t load_items = 0;
  std::size_t load_bytes = 0;
  std::uint64_t announced_epoch = 0;
  std::vector<int> devices;  // The cluster's numbers for the worker's own.

 private:
  struct Queued {
    Item item;
    OpPtr op;
    std::size_t bytes;
  };

  void OnWritable() override { Flush(); }
  void OnReply(Reply reply) override;
  void OnPong(const Status& status) override;
  void OnBroken(const Status& cause) override;
  bool MayWrite() const;
  Status Greet(Reply& reply);
  Status Match(Reply& reply);
  void Tick();
  void Lose(const Status& cause, bool silent = false);
  void LogRequest(const Request& request) const;

  Terms terms_;
  const int number_;
  const std::string task_;
  std::string address_;
  Welcome welcome_;
  std::uint64_t generation_ = 0;
  std::size_t window_ = kWindowBytes;
  bool up_ = false;
  Status loss_;
  TimePoint last_failed_look_ = TimePoint::min();
  std::vector<std::function<void(const Status&)>> connecting_;

  std::unique_ptr<Stream> stream_;
  Timer ticker_;
  Duration silence_{};
  bool pinging_ = false;

  Fifo<Queued> unsent_;
  std::uint64_t written_ = 0;                  // Items, and so the position of the first unsent.
  std::deque<std::vector<OpPtr>> unanswered_;  // By request and item.
  std::unordered_map<std::uint64_t, OpPtr> pending_;  // By id.
};

}  // namespace plait::eager
