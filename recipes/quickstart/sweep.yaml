# Six short runs of the quickstart.
method: bayes
run_cap: 6
metric: {name: eval/loss, goal: minimize}
parameters:
  train.learning_rate: {distribution: log_uniform_values, min: 1.0e-4, max: 1.0e-2}
  train.weight_decay: {values: [0.0, 0.1]}
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
program: prmtrain
command: ["${env}", "${interpreter}", -m, prmtrain, train, quickstart, train.num_train_epochs=2, "${args_no_hyphens}"]
