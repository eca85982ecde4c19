# The set-up of GPM's paper, which TRGP, CUBER, SGP and DFGP follow. The settings are from the code that was released
# with TRGP, SGP and DFGP. CUBER has none, and gets TRGP's. SGP's paper has no PMNIST, so there it gets its own α.
all:
  optimizer: sgd
  momentum: 0
  lr: 0.01
  centred: false
  infer_task: false

pmnist:
  model: mlp
  heads: one # A method that needs task labels keeps a head per task.
  batch_size: 10
  epochs: 5
  schedule: constant
  energy: [0.95, 0.99, 0.99]
  basis_samples: 300
  min_projection: 0.2
  strategies:
    dfgp: {energy: [0.94, 0.99, 0.99]}

cifar100:
  model: alexnet
  benchmark_args: {released: true}
  batch_size: 64
  epochs: 200
  schedule: plateau
  statistics: batch
  energy: 0.97
  energy_step: 0.003
  basis_samples: 125
  strategies:
    sgp: {lr: 0.05, min_lr: 5e-5}
    dfgp: {energy: 0.95, energy_step: 0}
