# Our own short schedules, not the papers'. Settings under `strategies` won on validation data: see tuning*.json in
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
    der: {lr: 0.0055, alpha: 0.99, beta: 0.38}
    ewc: {optimizer: sgd, lr: 0.054, momentum: 0.9, ewc_lambda: 6200.0}
    gem: {optimizer: sgd, lr: 0.038, momentum: 0.9, memory_strength: 0.8}
    gpm: {lr: 0.0097, energy: 0.81}
    lwf: {lr: 0.0063, alpha: 60.0, temperature: 5.4}
    mas: {optimizer: sgd, lr: 0.029, momentum: 0.9, lambda_reg: 0.46}
    naive: {optimizer: sgd, lr: 0.011, momentum: 0.9}
    one: {lr: 0.0091}
    osn: {lr: 0.0091, density: 0.67}
    osn+: {lr: 0.0092}
    packnet: {optimizer: sgd, lr: 0.05, momentum: 0.9, prune_proportion: 0.75}
    pnn: {lr: 0.0093}
    replay: {optimizer: sgd, lr: 0.057, momentum: 0.9}
    si: {optimizer: sgd, lr: 0.059, momentum: 0.9, si_lambda: 39.0}
    stil: {optimizer: sgd, lr: 0.05, momentum: 0.9, energy: 0.99}
    stil+: {optimizer: sgd, lr: 0.088, momentum: 0.9}
    wsn: {optimizer: sgd, lr: 0.05, momentum: 0.9, density: 0.3}

pmnist:
  model: mlp
  epochs: 3
  domain: {router_size: 1000}
  strategies:
    ewc: {lr: 0.0038, ewc_lambda: 440.0}
    gem: {optimizer: sgd, lr: 0.01, momentum: 0.9, memory_strength: 0.1}
    gpm: {lr: 0.001, energy: 0.95}
    lwf: {lr: 0.0012, alpha: 17.0, temperature: 1.8}
    naive: {optimizer: sgd, lr: 0.0065, momentum: 0.9}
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
      naive: {lr: 0.002}
      stil: {optimizer: sgd, lr: 0.025, momentum: 0.9, energy: 0.997}
      stil+: {lr: 0.001}

femnist10:
  model: mlp
  epochs: 30
  backward_transfer: true
  strategies:
    ewc: {optimizer: sgd, lr: 0.025, momentum: 0.9, ewc_lambda: 530.0}
    gem: {lr: 0.0082, memory_strength: 1.0}
    gpm: {optimizer: sgd, lr: 0.01, momentum: 0.9, energy: 0.95}
    joint: {optimizer: sgd, lr: 0.019, momentum: 0.9}
    lwf: {lr: 0.0046, alpha: 13.0, temperature: 7.1}
    naive: {optimizer: sgd, lr: 0.019, momentum: 0.9}
    one: {lr: 0.001}
    one-rounded: {lr: 0.001}
    one-warm: {lr: 0.001}
    osn: {optimizer: sgd, lr: 0.046, momentum: 0.9, density: 0.62}
    osn+: {lr: 0.002}
    stil: {lr: 0.0035, energy: 0.95}
    stil+: {lr: 0.003}
    wsn: {lr: 0.0084, density: 0.35}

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
    one-warm: {lr: 0.002}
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
    cuber: {lr: 0.003, energy: 0.97, min_projection: 0.5, penalty: 1}
    dfgp: {lr: 0.003, energy: 0.97, rho: 0.05}
    ewc: {lr: 0.001, ewc_lambda: 3000}
    gem: {lr: 0.001, memory_strength: 0.5}
    gpm: {lr: 0.003, energy: 0.97}
    lwf: {lr: 0.0046, alpha: 13.0, temperature: 7.1}
    one: {lr: 0.003}
    one-warm: {lr: 0.003}
    osn: {lr: 0.003, density: 0.5}
    sgp: {lr: 0.001, energy: 0.97, alpha: 10}
    stil: {lr: 0.003, energy: 0.97}
    stil+: {lr: 0.001}
    supsup: {lr: 0.001, density: 0.5}
    trgp: {lr: 0.003, energy: 0.97, min_projection: 0.5}
    wsn: {lr: 0.003, density: 0.5}

mixed:
  model: mlp
  epochs: 30
  backward_transfer: true
  strategies:
    one: {lr: 0.003}
    one-warm: {lr: 0.002}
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
