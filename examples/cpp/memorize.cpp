// Trains an adapter until the model continues the first token with the others, and saves it.
//
//   memorize MODEL OUT TOKEN TOKEN...

#include <exception>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "train/sft.h"

namespace {

void memorize(const std::string& folder, const std::string& out,
              const std::vector<nybble::Token>& tokens) {
  const nybble::ModelOptions options;  // A GPU if there is one, and bf16 activations.
  nybble::Model model(folder, options);
  nybble::Adapter adapter =
      nybble::Adapter::create(model.adapter_base(), {.targets = {"all-linear", "lm_head"}});
  nybble::Trainer trainer(model, &adapter);
  const std::vector examples{nybble::Example::from(tokens, 1)};
  for (int step = 0; step < 100; ++step) {
    if (nybble::sft_step(trainer, examples, 3e-3F).loss < 0.05) {
      break;
    }
  }
  adapter.save(out, folder);

  // The sampler runs on the weights and the adapter that the trainer has just used.
  const std::vector<nybble::Request> requests{{.prompt = {tokens.front()},
                                               .max_tokens = std::ssize(tokens) - 1,
                                               .sampling = {.temperature = 0}}};
  const std::vector completions = nybble::Engine(model).generate(requests, &adapter);
  std::cout << "Continued with";
  for (const nybble::Token token : completions.front().tokens) {
    std::cout << ' ' << token;
  }
  std::cout << '\n';
}

}  // namespace

int main(int count, char** arguments) {
  if (count < 5) {
    std::cerr << "Usage: memorize MODEL OUT TOKEN TOKEN...\n";
    return 2;
  }
  try {
    std::vector<nybble::Token> tokens;
    for (const char* argument : std::span(arguments, count).subspan(3)) {
      tokens.push_back(std::stoi(argument));
    }
    memorize(arguments[1], arguments[2], tokens);
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
