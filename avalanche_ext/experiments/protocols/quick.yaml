# Our own short schedules, not the papers'. Settings under `strategies` won on validation data: see tuning.json in
# benchmarks/results, or in its history. Anything else takes the untuned settings of `all`.
all:
  optimizer: adam
  lr: 1e-3
  batch_size: 64
  schedule: cosine

permuted-digits:
  model: mlp
  epochs: 10
  batch_size: 32
  strategies:
    agem: {optimizer: sgd, lr: 0.01, momentum: 0.9}
    der: {optimizer: sgd, lr: 0.01, momentum: 0.9, alpha: 0.5, beta: 0.5}
    ewc: {optimizer: sgd, lr: 0.01, momentum: 0.9, ewc_lambda: 10}
    gem: {optimizer: sgd, lr: 0.01, momentum: 0.9, memory_strength: 0.1}
    gpm: {optimizer: sgd, lr: 0.01, momentum: 0.9, energy: 0.9}
    lwf: {optimizer: sgd, lr: 0.01, momentum: 0.9, alpha: 1}
    mas: {optimizer: sgd, lr: 0.01, momentum: 0.9, lambda_reg: 0.1}
    naive: {optimizer: sgd, lr: 0.01, momentum: 0.9}
    one: {optimizer: sgd, lr: 0.05, momentum: 0.9}
    osn: {optimizer: sgd, lr: 0.05, momentum: 0.9, density: 0.3}
    osn+: {lr: 0.003}
    packnet: {optimizer: sgd, lr: 0.05, momentum: 0.9, prune_proportion: 0.75}
    pnn: {optimizer: sgd, lr: 0.05, momentum: 0.9}
    replay: {optimizer: sgd, lr: 0.05, momentum: 0.9}
    si: {optimizer: sgd, lr: 0.01, momentum: 0.9, si_lambda: 100}
    stil: {optimizer: sgd, lr: 0.05, momentum: 0.9, energy: 0.99}
    stil+: {optimizer: sgd, lr: 0.05, momentum: 0.9}
    wsn: {optimizer: sgd, lr: 0.05, momentum: 0.9, density: 0.3}

pmnist:
  model: mlp
  epochs: 3
  domain: {router_size: 1000}
  strategies:
    ewc: {lr: 0.001, ewc_lambda: 100}
    gem: {optimizer: sgd, lr: 0.01, momentum: 0.9, memory_strength: 0.1}
    gpm: {lr: 0.001, energy: 0.95}
    lwf: {optimizer: sgd, lr: 0.01, momentum: 0.9, alpha: 1}
    naive: {optimizer: sgd, lr: 0.01, momentum: 0.9}
    one: {optimizer: sgd, lr: 0.05, momentum: 0.9}
    one-warm: {lr: 0.003}
    osn: {optimizer: sgd, lr: 0.05, momentum: 0.9, density: 0.3}
    stil: {optimizer: sgd, lr: 0.05, momentum: 0.9, energy: 0.99}
    stil+: {optimizer: sgd, lr: 0.05, momentum: 0.9}
    wsn: {optimizer: sgd, lr: 0.05, momentum: 0.9, density: 0.3}

split-mnist:
  model: mlp
  epochs: 3
  class:
    strategies:
      joint: {lr: 0.003}
      naive: {lr: 0.001}
      stil: {optimizer: sgd, lr: 0.01, momentum: 0.9, energy: 0.99}
      stil+: {lr: 0.001}

femnist10:
  model: mlp
  epochs: 30
  backward_transfer: true
  strategies:
    ewc: {lr: 0.001, ewc_lambda: 3000}
    gem: {optimizer: sgd, lr: 0.01, momentum: 0.9, memory_strength: 0.1}
    gpm: {optimizer: sgd, lr: 0.01, momentum: 0.9, energy: 0.95}
    joint: {lr: 0.001}
    lwf: {optimizer: sgd, lr: 0.01, momentum: 0.9, alpha: 1}
    naive: {optimizer: sgd, lr: 0.01, momentum: 0.9}
    one: {lr: 0.001}
    one-rounded: {lr: 0.001}
    one-warm: {lr: 0.001}
    osn: {lr: 0.003, density: 0.5}
    osn+: {lr: 0.003}
    stil: {lr: 0.001, energy: 0.99}
    stil+: {lr: 0.003}
    wsn: {lr: 0.003, density: 0.5}

femnist-1: &writers
  model: mlp
  epochs: 30
  batch_size: 32
  strategies:
    one: {lr: 0.003}
    one-warm: {lr: 0.003}
    stil+: {lr: 0.003}

femnist-2:
  <<: *writers
  strategies:
    one: {lr: 0.003}
    one-warm: {lr: 0.003}
    stil+: {lr: 0.001}

cifar100:
  model: alexnet
  width: 0.5
  epochs: 12
  class:
    strategies:
      joint: {lr: 0.003}
      stil+: {lr: 0.001}
  strategies:
    ewc: {lr: 0.001, ewc_lambda: 3000}
    gem: {lr: 0.001, memory_strength: 0.5}
    lwf: {lr: 0.001, alpha: 1}
    one: {lr: 0.003}
    one-warm: {lr: 0.003}
    osn: {lr: 0.003, density: 0.5}
    stil: {lr: 0.001, energy: 0.99}
    stil+: {lr: 0.003}
    wsn: {lr: 0.003, density: 0.5}

mixed:
  model: mlp
  epochs: 30
  backward_transfer: true
  strategies:
    one: {lr: 0.003}
    one-warm: {lr: 0.003}
    stil+: {optimizer: sgd, lr: 0.05, momentum: 0.9}

cifar100-superclass:
  model: lenet5
  width: 0.5
  epochs: 12
  strategies:
    osn: {lr: 0.003, density: 0.3}
    wsn: {lr: 0.003, density: 0.5}

tiny-imagenet:
  model: tiny-imagenet-net
  width: 0.25
  epochs: 6
  strategies:
    osn: {lr: 0.003, density: 0.5}
    wsn: {lr: 0.003, density: 0.5}

cifar100-50: {model: alexnet, width: 0.5, epochs: 12}
mini-imagenet: {model: strided-resnet18, width: 0.5, epochs: 5}
folder: {batch_size: 32}
