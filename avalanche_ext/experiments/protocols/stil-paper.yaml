# STIL's Table 4 and Appendix B. What the paper leaves open is marked by its source: "released" is STIL's code
# (STILalg/STIL), "GPM" is the code of GPM, whose set-up the paper follows, and "ours" is our choice.
# The backbones are GPM's. STIL's code has wider ones: 2,000 units a layer in the MLP, and 4,096 in AlexNet.
# θ (0.70 to 0.95 in Table 4) belongs to similarity_rule=printed. The default, calibrated rule is ours.
all:
  optimizer: sgd
  batch_size: 64
  momentum: 0 # GPM
  centred: false # Eq. 18 and 20 as printed
  infer_task: false
  compared_tasks: null # all, as in Algorithm 1
  schedule: plateau # GPM, with the default plateau_epochs, plateau_factor, min_lr and held_out

pmnist: # Ours: all of MNIST. We take Appendix B's 6,000 training samples as a misprint.
  model: mlp
  heads: one # A method that needs task labels keeps a head per task, as STIL's code does.
  batch_size: 10
  epochs: 5
  lr: 0.01
  energy: [0.95, 0.99, 0.99]
  schedule: constant # GPM. STIL's code has momentum 0.9, and after the first task an exponential decay.
  domain: {router_size: 1000} # ours

cifar100:
  model: alexnet
  epochs: 100
  lr: 0.01
  energy: 0.97
  benchmark_args: {released: true} # GPM
  # released, as is the plateau schedule here:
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
  strategies:
    stil: {schedule: cosine}

femnist-1: &resnet
  model: reduced-resnet18
  epochs: 50
  lr: 0.1
  energy: 0.965
  statistics: batch # released for F-EMNIST, and GPM for the other streams
  # released, as is the plateau schedule here:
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
  benchmark_args: {released: true} # GPM

mini-imagenet:
  <<: *resnet
  epochs: 200
  energy: 0.985
  model: strided-resnet18 # GPM
  # released:
  momentum: 0
  min_lr: 1e-5
  held_out: 0.02

# On the streams below, STIL's code follows plateaus on the first task only, and then decays the rate exponentially.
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
