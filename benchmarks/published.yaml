# Published ACC, in per cent. OSN and WSN: OSN's Table 1. STIL: its Tables 6 and 11. GPM: its own paper.
# STIL's figures for F-EMNIST and F-CelebA are in its main text, which we could not get.
stil-paper:
  pmnist: {stil: 97.15, gpm: 93.91, remark: "STIL has task labels and a head per task, as in its released code."}
  pmnist (domain): {stil: 97.15, remark: "One head and no task labels, as the paper says. Our router finds the task."}
  cifar100: {stil: 75.28, gpm: 72.48, remark: "Ours is in bfloat16."}
  cifar100-superclass: {stil: 60.78, remark: &scrambled "Not comparable: the released loaders scramble these images."}
  mini-imagenet: {stil: 65.11}
  5-datasets: {stil: 93.46}
  emnist-femnist: {stil: 78.01}
  cifar100-fceleba: {stil: 65.46}
osn-paper:
  pmnist: {osn: 97.19, wsn: 96.51, remark: "Ours are from version 0.1."}
  cifar100: {osn: 79.78, wsn: 75.86, remark: "Ours is from version 0.1, on random groups of classes."}
  cifar100-superclass: {osn: 63.81, wsn: 61.34, remark: *scrambled}
  5-datasets: {osn: 93.32, wsn: 92.30}
  tiny-imagenet: {osn: 75.42, wsn: 71.96}
