#include "sim/world.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

namespace plait::sim {

class SimSocket;

// One direction of a connection.
struct Pipe : std::enable_shared_from_this<Pipe> {
  Pipe(Host& source, Host& target)
      : world(source.world()),
        from(source),
        to(target),
        capacity(world.model          ? 1 << 30
                 : world.Draw(3) == 0 ? 3000
                                      : 200'000) {}

  // 0 bytes are the end.
  void Carry(std::size_t count);
  void Deliver(std::size_t count);
  void Close() {
    if (!std::exchange(closed, true)) Carry(0);
  }

  World& world;
  const Host& from;
  const Host& to;
  const std::size_t capacity;
  std::string bytes;
  std::size_t read = 0;  // Offsets in `bytes`.
  std::size_t arrived = 0;
  TimePoint last_arrival;
  bool closed = false;  // By the writer.
  bool ended = false;   // As the reader sees it.
  bool reset = false;   // What is still on its way is lost.
  SimSocket* reader = nullptr;
  SimSocket* writer = nullptr;
};

class SimSocket final : public Socket {
 public:
  SimSocket(Host& host, std::shared_ptr<Pipe> in, std::shared_ptr<Pipe> out)
      : host_(host), in_(std::move(in)), out_(std::move(out)), timer_(host) {
    in_->reader = out_->writer = this;
    host.Own(out_);
  }

  ~SimSocket() override {
    in_->reader = out_->writer = nullptr;
    out_->Close();
  }

  Result<std::size_t> Read(std::span<const iovec> parts) override {
    if (in_->read == in_->arrived && in_->ended) return Status(Code::kPeerFailed, "closed");
    std::size_t total = 0;
    const std::size_t allowed = Some(in_->arrived - in_->read);
    for (const iovec& part : parts) {
      const std::size_t bytes = std::min(part.iov_len, allowed - total);
      if (bytes > 0) std::memcpy(part.iov_base, &in_->bytes[in_->read + total], bytes);
      total += bytes;
    }
    in_->read += total;
    if (in_->read > std::min<std::size_t>(in_->capacity, in_->bytes.size() / 2)) {
      in_->bytes = in_->bytes.substr(in_->read);
      in_->bytes.shrink_to_fit();
      in_->arrived -= std::exchange(in_->read, 0);
    }
    if (total > 0 && in_->writer != nullptr) in_->writer->Notify();
    if (total > 0) Notify();
    return total;
  }

  Result<std::size_t> Write(std::span<const iovec> parts) override {
    if (in_->ended || out_->closed) return Status(Code::kPeerFailed, "reset");
    std::size_t total = 0;
    const std::size_t allowed = Some(Room());
    for (const iovec& part : parts) {
      const std::size_t bytes = std::min(part.iov_len, allowed - total);
      if (bytes > 0) out_->bytes.append(static_cast<const char*>(part.iov_base), bytes);
      total += bytes;
    }
    host_.sent.writes += total > 0 ? 1 : 0;
    host_.sent.bytes += total;
    host_.sent.bytes_away += out_->to.machine != host_.machine ? total : 0;
    if (total > 0) out_->Carry(total);
    if (total > 0) Notify();
    return total;
  }

  void Watch(bool writable, std::function<void()> ready) override {
    wants_room_ = writable;
    ready_ = std::move(ready);
    Notify();
  }

  void Unwatch() override { ready_ = nullptr; }
  std::size_t Unconfirmed() const override { return 0; }
  std::string remote() const override { return "sim"; }
  int fd() const override { return -1; }

  void Notify() {
    if (!ready_) return host_.NoteTraffic();
    timer_.Start({}, [this] {
      const bool readable = in_->read < in_->arrived || in_->ended;
      if (!readable && (!wants_room_ || Room() == 0)) return;
      if (const std::function<void()> ready = ready_) {
        ready();
      } else {
        host_.NoteTraffic();
      }
    });
  }

 private:
  std::size_t Room() const { return out_->capacity - (out_->bytes.size() - out_->read); }
  std::size_t Some(std::size_t most) const {
    return most > 0 && !host_.world().model && host_.world().Draw(3) == 0
               ? 1 + host_.world().Draw(most - 1)
               : most;
  }

  Host& host_;
  const std::shared_ptr<Pipe> in_;
  const std::shared_ptr<Pipe> out_;
  bool wants_room_ = false;
  std::function<void()> ready_;
  Timer timer_;
};

void Pipe::Carry(std::size_t count) {
  last_arrival = std::max(last_arrival, world.now() + world.Delay());
  if (world.model) {
    const bool inside = from.machine == to.machine;
    const Model::Path& path = inside ? world.model->inside : world.model->between;
    TimePoint& left = world.busy_until[{from.machine, inside ? &from : nullptr}];
    left = std::max(left, world.now()) +
           Duration(std::llround(1e9 * static_cast<double>(count) / path.bytes_a_second));
    last_arrival = left + path.latency;
  }
  world.At(last_arrival, [self = shared_from_this(), count] { self->Deliver(count); });
}

void Pipe::Deliver(std::size_t count) {
  if (world.Severed(from, to)) {
    reset |= count == 0;
    return world.Hold([self = shared_from_this(), count] { self->Deliver(count); });
  }
  if (!reset) arrived += count;
  ended |= count == 0;
  if (reader != nullptr) reader->Notify();
}

bool World::Severed(const Host& a, const Host& b) const { return cut_ && a.side != b.side; }

void World::Heal() {
  cut_ = false;
  for (const auto& delivery : std::exchange(held_, {})) delivery();
}

std::uint64_t World::At(TimePoint time, std::function<void()> task) {
  tasks_[++last_id_] = std::move(task);
  due_.emplace(time, last_id_);
  return last_id_;
}

bool World::RunUntil(const std::function<bool()>& done, Duration limit) {
  const TimePoint end = now_ + limit;
  while (!done()) {
    while (!due_.empty() && !tasks_.contains(due_.top().second)) due_.pop();
    if (due_.empty() || due_.top().first > end) {
      now_ = end;
      return false;
    }
    now_ = std::max(now_, due_.top().first);
    current_ = due_.top().second;
    due_.pop();
    trace_.Add(now_.time_since_epoch().count()).Add(current_);
    const auto task = tasks_.extract(current_);
    task.mapped()();
  }
  return true;
}

Host::Hearer Host::OnTraffic(std::function<void()> hear) {
  auto hearer = std::make_shared<std::function<void()>>(std::move(hear));
  hearers_.push_back(hearer);
  return hearer;
}

void Host::NoteTraffic() const {
  for (const Hearer::weak_type& weak : hearers_) {
    if (const Hearer hearer = weak.lock()) (*hearer)();
  }
}

Scheduler::TimerId Host::After(Duration delay, std::function<void()> task) {
  if (killed_) return world_.At(kNever, nullptr);
  return world_.At(Later(Now(), delay), [this, task = std::move(task)] {
    if (killed_) return;
    if (!frozen_) return task();
    put_off_[world_.current()] = task;
  });
}

void Host::Cancel(TimerId timer) {
  if (timer == 0) return;
  world_.Cancel(timer);
  put_off_.erase(timer);
}

void Host::Thaw() {
  frozen_ = false;
  while (!put_off_.empty() && !frozen_ && !killed_) put_off_.extract(put_off_.begin()).mapped()();
}

Result<std::unique_ptr<Listener>> Host::Listen(std::string_view address) {
  struct Entry final : Listener {
    Entry(World& in, std::string_view at) : world(in), name(at) {}
    ~Entry() override { world.listeners[name].second = nullptr; }
    std::string address() const override { return name; }
    void Accept(OnAccept accept) override { world.listeners[name].second = std::move(accept); }
    World& world;
    const std::string name;
  };
  // An early caller waits.
  auto& [host, accept] = world_.listeners[std::string(address)];
  host = this;
  accept = [this, &accept = accept](std::unique_ptr<Socket> socket) {
    Post([&accept, socket = std::make_shared<decltype(socket)>(std::move(socket))] {
      if (accept) accept(std::move(*socket));
    });
  };
  return std::unique_ptr<Listener>(new Entry(world_, address));
}

Result<std::unique_ptr<Socket>> Host::Connect(std::string_view address) {
  const auto listener = world_.listeners.find(address);
  if (listener == world_.listeners.end()) return Status(Code::kUnavailable, "no such address");
  Host& target = *listener->second.first;
  if (world_.Severed(*this, target) && world_.Draw(1) == 0)
    return Status(Code::kUnavailable, "no route");
  const auto out = std::make_shared<Pipe>(*this, target);
  const auto in = std::make_shared<Pipe>(target, *this);
  const auto arrive = [&target, &accept = listener->second.second, in, out] {
    target.Own(in);
    if (target.killed_) return in->Close();
    target.Post([&target, &accept, in, out] {
      accept ? accept(std::make_unique<SimSocket>(target, out, in)) : in->Close();
    });
  };
  world_.At(Now() + world_.Delay(), [this, &target, arrive] {
    world_.Severed(*this, target) ? world_.Hold(arrive) : arrive();
  });
  return std::unique_ptr<Socket>(new SimSocket(*this, in, out));
}

std::string Host::Bytes(std::size_t count) {
  std::string bytes(count, '\0');
  for (char& byte : bytes) byte = static_cast<char>(world_.Draw(255));
  return bytes;
}

std::size_t Host::connections() const {
  std::set<const Pipe*> open;
  for (const std::weak_ptr<Pipe>& weak : pipes_) {
    if (const auto pipe = weak.lock(); pipe && !pipe->closed) open.insert(pipe.get());
  }
  return open.size();
}

void Host::Kill() {
  killed_ = true;
  std::exchange(put_off_, {});
  CloseSockets();
}

void Host::CloseSockets() {
  for (const std::weak_ptr<Pipe>& weak : pipes_) {
    if (const auto pipe = weak.lock()) pipe->Close();
  }
}

}  // namespace plait::sim
