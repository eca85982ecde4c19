# STIL's Table 4 and Appendix B. Lines marked "ours" are choices that the paper leaves open.
all:
  optimizer: sgd
  momentum: 0 # ours
  schedule: constant # ours
  batch_size: 64
  patience: 6 # ours: the paper stops early but does not say when
  # θ (0.70 to 0.95 in Table 4) belongs to similarity_rule=printed. The default, calibrated rule is ours.
  strategies:
    # These need task labels, so they keep a head per task where the paper has one head.
    stil+: {heads: per-task}
    osn+: {heads: per-task}
    osn: {heads: per-task}
    wsn: {heads: per-task}
    one: {heads: per-task}
    one-warm: {heads: per-task}
    one-rounded: {heads: per-task}

# Ours: all of MNIST. We take Appendix B's 6,000 training samples as a misprint.
pmnist: {model: mlp, heads: one, batch_size: 10, epochs: 5, lr: 0.01, energy: [0.95, 0.99, 0.99]}
cifar100: {model: alexnet, epochs: 100, lr: 0.01, energy: 0.97}
cifar100-superclass: {model: lenet5, epochs: 100, lr: 0.01, energy: 0.98}
mini-imagenet: {model: reduced-resnet18, epochs: 200, lr: 0.1, energy: 0.985}
5-datasets: {model: reduced-resnet18, epochs: 100, lr: 0.1, energy: 0.965}
femnist-1: {model: reduced-resnet18, epochs: 50, lr: 0.1, energy: 0.965}
femnist-2: {model: reduced-resnet18, epochs: 50, lr: 0.1, energy: 0.965}
fceleba-1: {model: mlp, heads: one, epochs: 50, lr: 0.01, energy: [0.95, 0.99, 0.99]}
fceleba-2: {model: mlp, heads: one, epochs: 50, lr: 0.01, energy: [0.95, 0.99, 0.99]}
emnist-femnist: {model: mlp, epochs: 50, lr: 0.01, energy: [0.95, 0.99, 0.99]}
cifar100-fceleba: {model: mlp, epochs: 50, lr: 0.01, energy: [0.95, 0.99, 0.99]}
