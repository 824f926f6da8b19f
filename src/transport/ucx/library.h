// The functions of UCX that Plait uses, looked up at run time.
#pragma once

#include <ucp/api/ucp.h>

#include "plait/status.h"

#define PLAIT_UCX_FUNCTIONS(X)       \
  X(ucp_am_recv_data_nbx);           \
  X(ucp_am_send_nbx);                \
  X(ucp_cleanup);                    \
  X(ucp_config_modify);              \
  X(ucp_config_read);                \
  X(ucp_config_release);             \
  X(ucp_ep_close_nbx);               \
  X(ucp_ep_create);                  \
  X(ucp_init_version);               \
  X(ucp_request_check_status);       \
  X(ucp_request_free);               \
  X(ucp_worker_arm);                 \
  X(ucp_worker_create);              \
  X(ucp_worker_destroy);             \
  X(ucp_worker_get_address);         \
  X(ucp_worker_get_efd);             \
  X(ucp_worker_progress);            \
  X(ucp_worker_release_address);     \
  X(ucp_worker_set_am_recv_handler); \
  X(ucs_status_string)

namespace plait::ucx {

struct Library {
  // It is never unloaded.
  static const Result<Library>& Get();

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument names a member.
#define PLAIT_UCX_MEMBER(name) decltype(&::name) name = nullptr
  PLAIT_UCX_FUNCTIONS(PLAIT_UCX_MEMBER);
#undef PLAIT_UCX_MEMBER
};

}  // namespace plait::ucx
