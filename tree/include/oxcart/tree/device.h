#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace oxcart {
namespace detail {

// These describe `c10::Device` and `c10::DeviceType`, which options accept with no torch header.
template <typename T>
concept TorchDevice = requires(const T& device) { device.is_meta(), device.str(); };
template <typename T>
concept TorchDeviceType = requires { T::CPU, T::CUDA, T::Meta; };

}  // namespace detail

enum class DeviceType : std::uint8_t { kCpu, kCuda };

/// Where memory is: on the host, or on a GPU.
class Device {
 public:
  constexpr Device() = default;
  /// A GPU with no index is the calling thread's current one.
  constexpr Device(DeviceType type, int index = -1)
      : type_(type), index_(static_cast<std::int8_t>(type == DeviceType::kCpu ? -1 : index)) {}
  /// From "cpu", "cuda" or "cuda:1". Any other device throws `std::invalid_argument`, here and
  /// in the next two.
  template <std::convertible_to<std::string_view> Name>
  Device(const Name& name) : Device(named(name)) {}
  template <detail::TorchDevice Other>
  Device(const Other& device)
      : Device(device.is_cpu()    ? Device()
               : device.is_cuda() ? Device(DeviceType::kCuda, device.index())
                                  : named(device.str())) {}
  template <detail::TorchDeviceType Type>
  Device(Type type, int index = -1)
      : Device(type == Type::CPU    ? Device()
               : type == Type::CUDA ? Device(DeviceType::kCuda, index)
                                    : named(DeviceTypeName(type, /*lower_case=*/true))) {}

  template <detail::TorchDevice Other>
  operator Other() const {
    return Other(str());
  }

  bool operator==(const Device&) const = default;
  template <detail::TorchDevice Other>
  bool operator==(const Other& other) const {
    return is_cpu() ? other.is_cpu() : other.is_cuda() && other.index() == index_;
  }

  bool is_cpu() const { return type_ == DeviceType::kCpu; }
  bool is_cuda() const { return type_ == DeviceType::kCuda; }
  bool has_index() const { return index_ >= 0; }
  int index() const { return index_; }
  /// As torch writes it: "cpu", "cuda" or "cuda:1".
  std::string str() const {
    return is_cpu() ? "cpu" : has_index() ? "cuda:" + std::to_string(index()) : "cuda";
  }

 private:
  static Device named(std::string_view name);

  DeviceType type_ = DeviceType::kCpu;
  std::int8_t index_ = -1;
};

inline constexpr Device kCpu;

/// A vector of devices, which can also be set from a vector of torch's.
struct Devices : std::vector<Device> {
  using vector::vector;
  template <std::convertible_to<Device> Other>
  Devices(const std::vector<Other>& others) : vector(others.begin(), others.end()) {}
};

}  // namespace oxcart
