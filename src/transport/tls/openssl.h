// What tls.cc and socket.cc share of OpenSSL.
#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <string>

namespace plait::openssl {

template <auto kFree>
struct Free {
  void operator()(auto* owned) const { kFree(owned); }
};
template <typename T, auto kFree>
using Owned = std::unique_ptr<T, Free<kFree>>;

// The certificate that a check has failed on, and why.
std::string DescribeRefusal(X509_STORE_CTX* check);
// The reason of this thread's first error. It forgets them all.
std::string TakeError();

}  // namespace plait::openssl
