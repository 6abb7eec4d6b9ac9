#include <oxcart/batching/padding.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::jit::Module doubler("doubler");
  doubler.define("def forward(self, x):\n  return 2 * x\n");
  const torch::Tensor padded = oxcart::pad({torch::ones({1}), torch::ones({3})}).data;
  std::cout << doubler.forward({padded}).toTensor().sum().item<int>() << '\n';
}
