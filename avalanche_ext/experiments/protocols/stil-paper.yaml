# STIL's Table 4 and Appendix B. What the paper leaves open is marked "released", from the code released with STIL and
# GPM, or "ours". θ (0.70 to 0.95 in Table 4) belongs to similarity_rule=printed. The default, calibrated rule is ours.
all:
  optimizer: sgd
  batch_size: 64
  momentum: 0
  centred: false # Eq. 18 and 20 as printed
  infer_task: false
  compared_tasks: null # all, as in Algorithm 1
  schedule: plateau # released, with the default plateau_epochs, plateau_factor, min_lr and held_out

pmnist: # Ours: all of MNIST. We take Appendix B's 6,000 training samples as a misprint.
  model: mlp
  heads: one # A method that needs task labels keeps a head per task. STIL's code has both too.
  batch_size: 10
  epochs: 5
  lr: 0.01
  energy: [0.95, 0.99, 0.99]
  schedule: constant # released. In five epochs no plateau can end.
  domain: {router_size: 1000} # ours

cifar100:
  model: alexnet
  epochs: 100
  lr: 0.01
  energy: 0.97
  # released:
  benchmark_args: {released: true}
  statistics: batch
  energy_step: 0.003
  basis_samples: 125
  strategies:
    stil: {momentum: 0.7, min_lr: 5e-6}

cifar100-superclass:
  model: lenet5
  epochs: 100
  lr: 0.01
  energy: 0.98
  # released:
  energy_step: 0.001
  basis_samples: 125

femnist-1: &resnet
  model: reduced-resnet18
  epochs: 50
  lr: 0.1
  energy: 0.965
  # released:
  statistics: batch
  momentum: 0.3
  plateau_epochs: 5
  plateau_factor: 3
  min_lr: 1e-3
  basis_samples: 100
femnist-2: *resnet
femnist10: *resnet # the released code's F-EMNIST-1

5-datasets:
  <<: *resnet
  epochs: 100
  benchmark_args: {released: true}

mini-imagenet:
  <<: *resnet
  epochs: 200
  energy: 0.985
  # released:
  model: strided-resnet18
  momentum: 0
  min_lr: 1e-5
  held_out: 0.02

fceleba-1: &celeba
  model: mlp
  heads: one
  epochs: 50
  lr: 0.01
  energy: [0.95, 0.99, 0.99]
  momentum: 0.9 # released
fceleba-2: *celeba

emnist-femnist: &mixed
  model: mlp
  epochs: 50
  lr: 0.01
  energy: [0.95, 0.99, 0.99]
  # released:
  momentum: 0.9
  held_out: 0.1
  benchmark_args: {released: true}
cifar100-fceleba: *mixed
