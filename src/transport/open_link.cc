#include "transport/open_link.h"

#include "base/try.h"
#include "transport/stream_link.h"

namespace plait {

std::unique_ptr<shm::Opening> OpenLink(Scheduler& scheduler, std::unique_ptr<Socket> socket,
                                       Medium medium, PortRange ucx_ports,
                                       std::shared_ptr<shm::Arena>& arena,
                                       const shm::Opening::Done& done) {
  if (medium != Medium::kSharedMemory) {
    done(medium == Medium::kUcx ? MakeUcxLink(std::move(socket), ucx_ports)
                                : MakeStreamLink(std::move(socket)));
    return nullptr;
  }
  auto opening = [&]() -> Result<std::unique_ptr<shm::Opening>> {
    if (!arena) {
      PLAIT_TRY(arena, shm::Arena::Create());
    }
    return shm::Opening::Start(scheduler, arena, std::move(socket), done);
  }();
  if (opening.ok()) return *std::move(opening);
  done(opening.status());
  return nullptr;
}

}  // namespace plait
