// Lends CPU kernels another generator than the default one, on this thread only.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace sim {

// Some kernels, such as dropout's, take no generator but call operators that do. This spare key sees those calls.
constexpr auto kLendingKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

inline thread_local const at::Generator* lent_generator = nullptr;

inline void pass_lent_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  auto slot = stack->end() - arguments.size();
  for (const c10::Argument& argument : arguments) {
    c10::IValue& value = *slot++;
    if (lent_generator && argument.name() == "generator") value = *lent_generator;
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLendingKey), stack);
}

inline void call_with_generator(const c10::OperatorHandle& op, c10::Stack* stack, const at::Generator& generator) {
  struct Loan {
    const at::Generator* previous;
    ~Loan() { lent_generator = previous; }
  } loan{std::exchange(lent_generator, &generator)};
  c10::impl::IncludeDispatchKeyGuard lending(kLendingKey);
  pass_lent_generator(op, c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

inline at::Generator copy_of_default_generator() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  std::lock_guard lock(generator.mutex());
  return generator.clone();
}

}  // namespace sim
