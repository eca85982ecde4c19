# The trials of --tune N: each strategy takes the first N of its list. All lists are equally long, and each tries
# both optimizers within its first three.
optimizers:
  - &adam_fast {optimizer: adam, lr: 3e-3, momentum: 0}
  - &adam {optimizer: adam, lr: 1e-3, momentum: 0}
  - &sgd_fast {optimizer: sgd, lr: 0.05, momentum: 0.9}
  - &adam_faster {optimizer: adam, lr: 1e-2, momentum: 0}
  - &sgd {optimizer: sgd, lr: 0.01, momentum: 0.9}
  - &adam_slow {optimizer: adam, lr: 3e-4, momentum: 0}

default: [*adam_fast, *adam, *sgd_fast, *adam_faster, *sgd, *adam_slow]
naive: [*adam, *sgd, *adam_slow, *adam_fast, *sgd_fast, *adam_faster]
stil:
  - {<<: *sgd, energy: 0.99}
  - {<<: *adam, energy: 0.99}
  - {<<: *sgd_fast, energy: 0.99}
  - {<<: *adam_fast, energy: 0.99}
  - {<<: *adam, energy: 0.95}
  - {<<: *sgd, energy: 0.95}
gpm:
  - {<<: *sgd, energy: 0.95}
  - {<<: *adam, energy: 0.95}
  - {<<: *sgd, energy: 0.9}
  - {<<: *adam, energy: 0.9}
  - {<<: *sgd_fast, energy: 0.95}
  - {<<: *sgd, energy: 0.98}
wsn: &masking
  - {<<: *adam_fast, density: 0.3}
  - {<<: *adam_fast, density: 0.5}
  - {<<: *sgd_fast, density: 0.3}
  - {<<: *adam, density: 0.5}
  - {<<: *adam_fast, density: 0.1}
  - {<<: *adam, density: 0.3}
osn: *masking
ewc:
  - {<<: *sgd, ewc_lambda: 10}
  - {<<: *adam, ewc_lambda: 100}
  - {<<: *adam, ewc_lambda: 3000}
  - {<<: *adam_fast, ewc_lambda: 1000}
  - {<<: *sgd, ewc_lambda: 1}
  - {<<: *adam_fast, ewc_lambda: 30000}
lwf:
  - {<<: *adam, alpha: 1}
  - {<<: *sgd, alpha: 1}
  - {<<: *adam_slow, alpha: 3}
  - {<<: *adam, alpha: 5}
  - {<<: *adam_fast, alpha: 0.3}
  - {<<: *sgd, alpha: 0.3}
gem:
  - {<<: *sgd, memory_strength: 0.5}
  - {<<: *adam, memory_strength: 0.5}
  - {<<: *sgd, memory_strength: 0.1}
  - {<<: *sgd_fast, memory_strength: 0.5}
  - {<<: *adam_fast, memory_strength: 0.1}
  - {<<: *adam, memory_strength: 0}
agem: &rehearsing [*adam, *sgd, *sgd_fast, *adam_fast, *adam_slow, *adam_faster]
replay: *rehearsing
der:
  - {<<: *adam, alpha: 0.1, beta: 0.5}
  - {<<: *sgd, alpha: 0.5, beta: 0.5}
  - {<<: *sgd, alpha: 0.1, beta: 1}
  - {<<: *adam, alpha: 0.5, beta: 1}
  - {<<: *adam_fast, alpha: 0.1, beta: 0.5}
  - {<<: *adam_slow, alpha: 1, beta: 0.5}
si: # Avalanche caps each weight's importance at 0.001.
  - {<<: *sgd, si_lambda: 100}
  - {<<: *adam, si_lambda: 100}
  - {<<: *sgd, si_lambda: 1000}
  - {<<: *adam, si_lambda: 10}
  - {<<: *adam_fast, si_lambda: 1000}
  - {<<: *sgd, si_lambda: 10}
mas:
  - {<<: *sgd, lambda_reg: 0.1}
  - {<<: *adam, lambda_reg: 0.1}
  - {<<: *adam, lambda_reg: 1}
  - {<<: *adam_fast, lambda_reg: 10}
  - {<<: *sgd, lambda_reg: 0.01}
  - {<<: *adam, lambda_reg: 0.01}
packnet:
  - {<<: *adam_fast, prune_proportion: 0.75}
  - {<<: *adam, prune_proportion: 0.85}
  - {<<: *sgd_fast, prune_proportion: 0.75}
  - {<<: *adam_fast, prune_proportion: 0.9}
  - {<<: *adam, prune_proportion: 0.6}
  - {<<: *adam_faster, prune_proportion: 0.85}
