#include "mesh/mesh.h"

namespace plait {

Future<> Mesh::Start(Options options, OnMeshEvent on_event) {
  options_ = std::move(options);
  const Roster& roster = *options_.roster;
  gate_.Open({roster.secret, options_.peer_timeout},
             [this](Connection connection) { Accept(std::move(connection)); });
  broker_ = std::make_unique<LinkBroker>(gate_, roster, options_.rank, options_.hub, on_event);
  Promise<> promise;
  Future<> connected = promise.future();
  overlay_ = std::make_unique<Overlay>(
      scheduler_, gate_, roster, options_.rank, options_.peer_timeout,
      [this, on_event = std::move(on_event)](MeshEvent event) {
        if (const auto* departure = std::get_if<Departure>(&event)) {
          broker_->OnDeparture(departure->rank);
        }
        on_event(std::move(event));
      },
      std::move(promise));
  return connected;
}

void Mesh::Accept(Connection connection) {
  const auto [purpose, from, to] = connection.introduction;
  if (to != options_.rank || from == to || from < 0 || from >= options_.roster->size()) return;
  if (purpose == Purpose::kOverlay) {
    overlay_->Accept(std::move(connection));
  } else if (purpose == Purpose::kLink || purpose == Purpose::kKnock) {
    broker_->Accept(std::move(connection));
  }
}

void Mesh::RequestLink(int peer) {
  scheduler_.Post([this, peer] { broker_->Request(peer); });
}

void Mesh::Announce(std::string body) {
  scheduler_.Post([this, body = std::move(body)] { overlay_->Announce(body); });
}

Future<> Mesh::Leave(std::string farewell) {
  auto promise = std::make_shared<Promise<>>();
  Future<> heard = promise->future();
  scheduler_.Post([this, promise, farewell = std::move(farewell)] {
    overlay_->Leave(farewell, std::move(*promise));
  });
  return heard;
}

}  // namespace plait
