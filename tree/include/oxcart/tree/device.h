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

enum class ArrayDeviceType : std::uint8_t { kCpu, kCuda };

/// Where memory is: on the host, or on a GPU.
class ArrayDevice {
 public:
  constexpr ArrayDevice() = default;
  /// A GPU with no index is the calling thread's current one.
  constexpr ArrayDevice(ArrayDeviceType type, int index = -1)
      : type_(type), index_(static_cast<std::int8_t>(type == ArrayDeviceType::kCpu ? -1 : index)) {}
  /// From "cpu", "cuda" or "cuda:1". Any other device throws `std::invalid_argument`, here and
  /// in the next two.
  template <std::convertible_to<std::string_view> Name>
  ArrayDevice(const Name& name) : ArrayDevice(named(name)) {}
  template <detail::TorchDevice Other>
  ArrayDevice(const Other& device)
      : ArrayDevice(device.is_cpu()    ? ArrayDevice()
                    : device.is_cuda() ? ArrayDevice(ArrayDeviceType::kCuda, device.index())
                                       : named(device.str())) {}
  template <detail::TorchDeviceType Type>
  ArrayDevice(Type type, int index = -1)
      : ArrayDevice(type == Type::CPU    ? ArrayDevice()
                    : type == Type::CUDA ? ArrayDevice(ArrayDeviceType::kCuda, index)
                                         : named(DeviceTypeName(type, /*lower_case=*/true))) {}

  template <detail::TorchDevice Other>
  operator Other() const {
    return Other(str());
  }

  bool operator==(const ArrayDevice&) const = default;
  template <detail::TorchDevice Other>
  bool operator==(const Other& other) const {
    return is_cpu() ? other.is_cpu() : other.is_cuda() && other.index() == index_;
  }

  bool is_cpu() const { return type_ == ArrayDeviceType::kCpu; }
  bool is_cuda() const { return type_ == ArrayDeviceType::kCuda; }
  bool has_index() const { return index_ >= 0; }
  int index() const { return index_; }
  /// As torch writes it: "cpu", "cuda" or "cuda:1".
  std::string str() const {
    return is_cpu() ? "cpu" : has_index() ? "cuda:" + std::to_string(index()) : "cuda";
  }

 private:
  static ArrayDevice named(std::string_view name);

  ArrayDeviceType type_ = ArrayDeviceType::kCpu;
  std::int8_t index_ = -1;
};

inline constexpr ArrayDevice kCpu;

/// A vector of devices, which can also be set from a vector of torch's.
struct Devices : std::vector<ArrayDevice> {
  using vector::vector;
  template <std::convertible_to<ArrayDevice> Other>
  Devices(const std::vector<Other>& others) : vector(others.begin(), others.end()) {}
};

}  // namespace oxcart
