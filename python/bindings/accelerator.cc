// The core's way to GPUs in a Python program. It converts the arguments, and leaves the work to
// oxcart._accelerator.

#include "oxcart/tree/detail/accelerator.h"

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "bindings.h"
#include "errors.h"
#include "gil.h"
#include "oxcart/base/fd.h"
#include "oxcart/batching/device_copies.h"
#include "tensors.h"

namespace oxcart::python {
namespace {

// What Python raises is thrown as an error that needs no GIL, unless it is one like Ctrl-C.
template <typename Work>
auto with_gil_for_device(const Work& work) {
  attach_worker();
  const Gil gil;
  try {
    return work();
  } catch (const py::error_already_set& error) {
    if (error.matches(PyExc_ValueError)) throw std::invalid_argument(py::str(error.value()));
    throw std::runtime_error(current_message());
  }
}

template <typename... Args>
py::object call_accelerator(const char* function, Args&&... args) {
  // Under the GIL. A static's own lock could deadlock with it, since an import lets it go.
  static py::handle module;
  if (!module) {
    module = call(py::module_::import("importlib").attr("import_module"), "oxcart._accelerator")
                 .release();
  }
  return call(module.attr(function), std::forward<Args>(args)...);
}

// A contiguous array's memory, as a uint8 tensor.
py::object bytes_tensor(const Array& array) {
  Array bytes = Array::over(ArrayKind::kTensor, DType::of(ElementType::kUInt8),
                            {static_cast<std::int64_t>(array.nbytes())}, array.data, array.buffer);
  bytes.device = array.device;
  return view_as_tensor(bytes);
}

py::list bytes_tensors(std::span<const Array> arrays) {
  py::list tensors;
  for (const Array& array : arrays) tensors.append(bytes_tensor(array));
  return tensors;
}

class PythonEvent final : public Event {
 public:
  explicit PythonEvent(py::object event) : event_(std::make_unique<PythonRef>(std::move(event))) {}
  PythonEvent(const PythonEvent&) = delete;
  PythonEvent& operator=(const PythonEvent&) = delete;
  // CUDA fails in a forked child, and torch aborts if that happens while it destroys an event.
  ~PythonEvent() override {
    if (fork_generation() != generation_) std::ignore = event_.release();
  }

  bool has_passed() const override { return call_method("has_passed"); }
  void wait() const override { call_method("wait"); }
  void hold_current_stream() const override { call_method("hold_current_stream"); }

 private:
  bool call_method(const char* name) const {
    return with_gil_for_device([&] { return call(event_->get().attr(name)).ptr() == Py_True; });
  }

  std::unique_ptr<PythonRef> event_;
  const std::uint32_t generation_ = fork_generation();
};

class PythonAccelerator final : public Accelerator {
 public:
  ArrayDevice open(ArrayDevice device) override {
    return with_gil_for_device([&] {
      return ArrayDevice(ArrayDeviceType::kCuda,
                         call_accelerator("open_device", device.index()).cast<int>());
    });
  }

  void make_current(ArrayDevice device) override {
    with_gil_for_device([&] { call_accelerator("make_current", device.index()); });
  }

  Buffer allocate(std::size_t nbytes, ArrayDevice device) override {
    return allocate_by("allocate", nbytes, device);
  }

  Buffer allocate_pinned(std::size_t nbytes, ArrayDevice device) override {
    return allocate_by("allocate_pinned", nbytes, device);
  }

  void use_on_current_stream(std::span<const Array> arrays, ArrayDevice device) override {
    with_gil_for_device([&] {
      py::list storages;
      for (const Array& array : arrays) {  // The array itself may have gaps.
        storages.append(bytes_tensor(Array::in(array.kind, DType::of(ElementType::kUInt8),
                                               {static_cast<std::int64_t>(array.buffer.size())},
                                               array.buffer, device)));
      }
      call_accelerator("use_on_current_stream", storages, device.index());
    });
  }

  std::shared_ptr<Event> record(ArrayDevice device) override {
    return with_gil_for_device(
        [&] { return std::make_shared<PythonEvent>(call_accelerator("Event", device.index())); });
  }

  void run(std::span<const StridedCopy> copies, ArrayDevice device) override {
    with_gil_for_device([&] {
      if (try_kernel(copies, device)) return;
      py::list steps;
      for (const auto& [target, source, value] : operator_steps(copies, device)) {
        steps.append(py::make_tuple(view_as_tensor(target),
                                    source ? view_as_tensor(*source) : py::int_(value)));
      }
      call_accelerator("run_operators", steps);
    });
  }

  void copy(const Array& target, const Array& source) override {
    with_gil_for_device(
        [&] { call_accelerator("copy", bytes_tensor(target), bytes_tensor(source)); });
  }

  Copies upload(std::span<const Array> sources, ArrayDevice device) override {
    return transfer("upload", sources, device);
  }

  Copies download(std::span<const Array> sources, ArrayDevice device) override {
    return transfer("download", sources, device);
  }

 private:
  static Buffer allocate_by(const char* function, std::size_t nbytes, ArrayDevice device) {
    return with_gil_for_device(
        [&] { return to_array(call_accelerator(function, nbytes, device.index())).buffer; });
  }

  static Copies transfer(const char* function, std::span<const Array> sources, ArrayDevice device) {
    return with_gil_for_device([&] {
      const py::tuple result = call_accelerator(function, bytes_tensors(sources), device.index());
      Copies copies{{}, std::make_shared<PythonEvent>(result[1])};
      for (const py::handle target : result[0]) copies.targets.push_back(to_array(target).buffer);
      return copies;
    });
  }

  bool try_kernel(std::span<const StridedCopy> copies, ArrayDevice device) {
    const auto upload_table = [device](const Array& table) {
      return with_gil_for_device([&] {
        return to_array(call_accelerator("upload_table", bytes_tensor(table), device.index()))
            .buffer;
      });
    };
    const py::cpp_function launch([&](std::uintptr_t stream) {
      const NoGil released;  // A launch waits while the stream's queue is full.
      const char* const reason = kernel_.why_unusable(device);
      if (reason == nullptr) {
        kernel_.run(copies, device, reinterpret_cast<void*>(stream), upload_table);
      }
      return reason;
    });
    return call_accelerator("try_kernel", launch, device.index()).cast<bool>();
  }

  CopyKernel kernel_;
};

}  // namespace

void install_accelerator() { Accelerator::install(new PythonAccelerator); }

}  // namespace oxcart::python
