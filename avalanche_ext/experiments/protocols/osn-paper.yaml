# OSN's Appendix B. Lines marked "ours" are choices that the paper leaves open, and the `released`
# streams are those of WSN's code, whose settings the paper says it follows.
# It gives no c, k, ρ, γ or ε either: those not set here are the strategies' defaults, and ours.
all:
  optimizer: adam
  lr: 1e-3
  schedule: cosine # ours: the paper gives only the initial learning rate
  batch_size: 64
  centred: false # Eq. 12 as printed
  infer_task: false

pmnist:
  model: mlp
  batch_size: 10
  epochs: 15
  strategies:
    osn: {density: 0.3} # ours
    wsn: {density: 0.3} # ours
cifar100: {model: alexnet, epochs: 50, benchmark_args: {released: true}}
cifar100-50: {model: alexnet, epochs: 50, benchmark_args: {released: true}}
cifar100-superclass: {model: lenet5, epochs: 120}
5-datasets: {model: reduced-resnet18, epochs: 80, benchmark_args: {released: true}}
tiny-imagenet: {model: tiny-imagenet-net, epochs: 40, benchmark_args: {released: true}}
