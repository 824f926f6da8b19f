#include "transport/tls/tls.h"

#include "status_matchers.h"
#include "transport/authority.h"

namespace plait {
namespace {

TEST(Tls, RefusesFilesThatNoPeerWouldAccept) {
  const Authority ours("ours");
  const Authority theirs("theirs");
  const Tls::Files good = ours.Sign("good");
  const Tls::Files foreign = theirs.Sign("foreign");
  const auto refused = [](const Tls::Files& files, std::initializer_list<std::string_view> words) {
    EXPECT_TRUE(FailedWith(Tls::Load(files).status(), Code::kInvalidArgument, words));
  };
  refused(ours.Sign("old", -1), {"old.pem", "\"CN=old\"", "has expired"});
  refused({good.authority, foreign.certificate, foreign.key},
          {"\"CN=foreign\", issued by \"CN=theirs\""});
  refused({good.authority, good.certificate, foreign.key}, {"foreign.key is not the key of"});
  refused({good.key, good.certificate, good.key}, {"PLAIT_TLS_CA", "no PEM certificate"});
  refused({good.authority, good.certificate, good.certificate}, {"PLAIT_TLS_KEY", "no PEM key"});
  refused({good.authority, "/nowhere.pem", good.key}, {"PLAIT_TLS_CERT: cannot read /nowhere.pem"});
  EXPECT_TRUE(FailedWith((*Tls::Load(good))->Verify((*Tls::Load(foreign))->pem().certificate),
                         Code::kMismatch, {"CN=foreign"}));
}

}  // namespace
}  // namespace plait
