#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace oxcart {

enum class DeviceType : std::uint8_t { kCpu, kCuda };

/// Where memory is: on the host, or on a GPU.
class Device {
 public:
  constexpr Device() = default;
  /// A GPU with no index is the calling thread's current one.
  constexpr Device(DeviceType type, int index = -1)
      : type_(type), index_(static_cast<std::int8_t>(type == DeviceType::kCpu ? -1 : index)) {}
  /// From a `Device`. Throws `std::invalid_argument` for other types than these two.
  template <typename TorchDevice>
    requires requires(const TorchDevice& device) { device.is_meta(), device.str(); }
  Device(const TorchDevice& device)
      : Device(device.is_cpu() ? DeviceType::kCpu : DeviceType::kCuda, device.index()) {
    if (!device.is_cpu() && !device.is_cuda()) {
      throw std::invalid_argument("device must be the CPU or a CUDA GPU, not " + device.str());
    }
  }

  bool operator==(const Device&) const = default;

  bool is_cpu() const { return type_ == DeviceType::kCpu; }
  bool is_cuda() const { return type_ == DeviceType::kCuda; }
  bool has_index() const { return index_ >= 0; }
  int index() const { return index_; }
  /// As torch writes it: "cpu", "cuda" or "cuda:1".
  std::string str() const {
    return is_cpu() ? "cpu" : has_index() ? "cuda:" + std::to_string(index()) : "cuda";
  }

 private:
  DeviceType type_ = DeviceType::kCpu;
  std::int8_t index_ = -1;
};

inline constexpr Device kCpu;

}  // namespace oxcart
