# Published ACC, in per cent, with our remark where one is needed. OSN and WSN: OSN's Tables 1 and 3. STIL: its Tables 6
# and 11. GPM: its own paper. STIL's figures for F-EMNIST and F-CelebA are in its main text, which we could not get.
# TRGP, DFGP and SupSup: OSN's Table 1.
stil-paper:
  pmnist:
    stil: [97.15, "With task labels and a head per task, as in STIL's released code."]
    gpm: [93.91]
  pmnist (domain):
    stil: [97.15, "With one head and no task labels, as the paper says. Our router finds the task."]
  cifar100:
    stil: [75.28, "Ours is in bfloat16."]
    gpm: [72.48]
  cifar100-superclass:
    stil: [60.78, &scrambled "Not comparable: the released loaders scramble these images."]
  mini-imagenet: {stil: [65.11]}
  5-datasets: {stil: [93.46]}
  emnist-femnist: {stil: [78.01]}
  cifar100-fceleba: {stil: [65.46]}
osn-paper:
  pmnist:
    osn: [97.19, "Ours adds kept directions."]
    wsn: [96.51]
    supsup: [96.31]
  cifar100:
    "osn@rho=0,mixup_weight=0": [78.23, "Both are without Eq. 8 and 9. Ours adds kept directions."]
    osn: [79.78, "Ours adds kept directions, and is in bfloat16."]
    wsn: [75.86]
    supsup: [75.47]
  cifar100-superclass:
    osn: [63.81, *scrambled]
    wsn: [61.34, *scrambled]
  5-datasets: {osn: [93.32], wsn: [92.30]}
  tiny-imagenet: {osn: [75.42], wsn: [71.96]}
gpm-paper:
  pmnist:
    trgp: [96.34, "Ours has a head per task."]
    cuber: [97.25, "Ours is our reading, with a head per task. We could not check the figure in its paper."]
    dfgp: [94.64]
  cifar100: {trgp: [74.46], dfgp: [74.59]}
