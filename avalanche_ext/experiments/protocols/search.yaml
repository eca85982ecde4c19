default:
  - {optimizer: adam, lr: 3e-3, momentum: 0}
  - {optimizer: adam, lr: 1e-3, momentum: 0}
  - {optimizer: sgd, lr: 0.05, momentum: 0.9}
  - {optimizer: adam, lr: 1e-2, momentum: 0}
  - {optimizer: sgd, lr: 0.01, momentum: 0.9}
  - {optimizer: sgd, lr: 0.1, momentum: 0.9}
