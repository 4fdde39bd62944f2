# FoVer's learning rates. The paper ranks them by best-of-5 accuracy on three other tasks; this ranks them by step AUROC.
method: grid
metric: {name: eval/step_auroc, goal: maximize}
parameters:
  train.learning_rate: {values: [1.0e-6, 2.0e-6, 5.0e-6, 1.0e-5]}
program: prmtrain
command: ["${env}", launch/local.sh, configs/zero3.yaml, train, fover-qwen, "${args_no_hyphens}"]
