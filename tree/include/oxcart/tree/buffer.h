#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace oxcart {

/// Shares the ownership of some memory, on any device. The last copy may go on any thread.
class Buffer {
 public:
  static constexpr std::size_t kAlignment = 64;

  /// Owns nothing.
  Buffer() = default;
  Buffer(std::shared_ptr<char> data, std::size_t size) : data_(std::move(data)), size_(size) {}

  /// Uninitialised host memory, aligned to `kAlignment`.
  static Buffer allocate(std::size_t size);
  /// Memory that stays valid for as long as `owner` exists.
  template <typename Owner>
  static Buffer adopt(void* data, std::size_t size, Owner owner) {
    return {std::shared_ptr<char>(static_cast<char*>(data), Deleter<Owner>{std::move(owner)}),
            size};
  }

  explicit operator bool() const { return use_count() > 0; }
  char* data() const { return data_.get(); }
  std::size_t size() const { return size_; }
  long use_count() const { return data_.use_count(); }

  /// What `adopt` was given, if that is an `Owner`.
  template <typename Owner>
  Owner* owner() const {
    auto* const deleter = std::get_deleter<Deleter<Owner>>(data_);
    return deleter != nullptr ? &deleter->owner : nullptr;
  }

 private:
  template <typename Owner>
  struct Deleter {
    void operator()(char* /*data*/) const {}  // The owner goes with the deleter, straight after.
    Owner owner;
  };

  std::shared_ptr<char> data_;
  std::size_t size_ = 0;
};

}  // namespace oxcart
