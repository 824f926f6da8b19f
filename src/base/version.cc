#include "plait/plait.h"

namespace plait {

std::string_view Version() { return PLAIT_VERSION; }

}  // namespace plait
