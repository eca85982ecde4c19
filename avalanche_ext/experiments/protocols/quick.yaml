# Our own short schedules, not the papers'.
all:
  optimizer: adam
  lr: 1e-3
  batch_size: 64
  schedule: cosine

permuted-digits: {model: mlp, epochs: 10, batch_size: 32}
pmnist: {model: mlp, epochs: 3}
femnist10: {model: mlp, epochs: 30, backward_transfer: true}
mixed: {model: mlp, epochs: 30, backward_transfer: true}
cifar100: {model: alexnet, width: 0.5, epochs: 12}
folder: {batch_size: 32}
