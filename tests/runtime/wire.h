#pragma once

#include <memory>
#include <new>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "../batching/trees.h"
#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/rpc/recycling.h"

// What the tests of the codec share.

namespace oxcart::test {

inline constexpr DecodeRules kAcceptAll{.allow_pickle = true};

/// An encoded tree that a test can change.
struct Wire {
  explicit Wire(const Tree& tree) {
    Encoder encoder(1 << 20);
    const rpc::Payload payload = encoder.encode(tree);
    schema = payload.schema;
    body = payload.body;
    blocks.assign(payload.blocks.begin(), payload.blocks.end());
  }

  // Each buffer has its exact size, so that a sanitizer sees any overrun.
  rpc::Message message() const {
    rpc::Message message;
    message.schema = std::make_shared<const std::string>(schema);
    message.storage = rpc::recycled_storage(body.size());
    message.body = {message.storage.get(), body.copy(message.storage.get(), body.size())};
    for (const std::string& block : blocks) {
      const auto copy = std::make_shared<std::string>(block);
      message.blocks.push_back({{copy, copy->data()}, copy->size()});
    }
    return message;
  }

  Tree decoded(const DecodeRules& rules = kAcceptAll) const { return decode(message(), rules); }

  std::string schema;
  std::string body;
  std::vector<std::string> blocks;
};

/// While it lives, this thread's `operator new` throws `std::logic_error` for a gigabyte or more.
struct ModestAllocations {
  static constexpr std::size_t kTooMany = 1 << 30;
  static inline thread_local bool is_on = false;

  ModestAllocations() { is_on = true; }
  ~ModestAllocations() { is_on = false; }
};

// The program is linked with --wrap for `operator new`. Replacing that would blind the sanitizers.
void* real_new(std::size_t size) asm("__real__Znwm");
[[gnu::used, gnu::visibility("default")]] inline void* modest_new(std::size_t size) asm(
    "__wrap__Znwm");
inline void* modest_new(std::size_t size) {
  if (size >= ModestAllocations::kTooMany && ModestAllocations::is_on) {
    throw std::logic_error(std::to_string(size) + " bytes were wanted");
  }
  return real_new(size);
}

/// `use` does with a decoded tree what a receiver would.
inline void expect_mutations_to_be_decoded_or_refused(const std::vector<Tree>& trees,
                                                      void (*use)(const Tree&)) {
  const ModestAllocations allocations;
  ASSERT_THROW(Buffer::allocate(ModestAllocations::kTooMany), std::logic_error);
  int refused = 0;
  constexpr int kSeeds = 10'000;
  for (int seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    Wire wire(trees[seed % trees.size()]);
    for (std::int64_t left = between(random, 1, 3); left > 0; --left) {
      std::string& bytes = random() % 4 == 0 ? wire.schema : wire.body;
      // Half of the changes go to the start, where the shapes are.
      const std::size_t reach = random() % 2 == 0 ? 16 : bytes.size();
      const std::size_t at = random() % (std::min(reach, bytes.size()) + 1);
      std::string count;
      put_count(count, random() % 2 == 0 ? random() % 8 : std::uint64_t{1} << (random() % 64));
      bytes.replace(at, random() % 8 == 0 ? random() % 9 : 1,
                    random() % 4 == 0 ? std::string(1, static_cast<char>(random())) : count);
    }
    try {
      use(wire.decoded());
    } catch (const EncodeError&) {
      ++refused;
    } catch (const std::exception& error) {
      FAIL() << "seed " << seed << ": " << error.what();
    }
  }
  EXPECT_GT(refused, kSeeds / 2);
  EXPECT_LT(refused, kSeeds);
}

}  // namespace oxcart::test
