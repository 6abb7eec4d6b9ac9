// Serves a model that Python has exported, in batches, until its standard input ends.

#include <oxcart/oxcart.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <exception>
#include <iostream>
#include <limits>
#include <string>

namespace {

struct Prediction {
  at::Tensor logits;
  at::Tensor best;
  OXCART_FIELDS(logits, best)
};

void serve(const std::string& model_path) {
  torch::inductor::AOTIModelPackageLoader model(model_path);
  oxcart::Peer peer({.name = "service"});  // After the model, so that it ends before it.

  // Each caller sends one row, and `features` has those of up to 32.
  peer.define("predict",
              [&model](const at::Tensor& features) {
                const at::Tensor logits = model.run({features}).front();
                return Prediction{logits, logits.argmax(-1)};
              },
              {.names = {"features"}, .batch = oxcart::Batching{.max_size = 32}});

  // A coroutine holds no thread while it waits, for the model or for its caller's own function.
  peer.define("classify",
              [&peer](const oxcart::Context& context,
                      const at::Tensor& features) -> oxcart::Future<std::string> {
                const Prediction prediction =
                    co_await peer.submit<Prediction>("service", "predict", features);
                const auto index = prediction.best.item<std::int64_t>();
                co_return co_await peer.submit<std::string>(context.callers[0], "label", index);
              },
              {.names = {"features"}});

  std::cout << peer.listen() << '\n' << std::flush;
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  peer.close(std::chrono::seconds(5));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: service MODEL.pt2\n";
    return 2;
  }
  try {
    serve(argv[1]);
  } catch (const std::exception& error) {
    std::cerr << "service: " << error.what() << '\n';
    return 1;
  }
}
