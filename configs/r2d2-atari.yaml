# R2D2 on any Atari game, with its paper's learning settings; Breakout unless env.id says otherwise.
# Needs: the atari extra, many cores (the paper had 256 actors), and a GPU with 20 GiB for the device cache
# Reaches: not measured in full; shrunk, it learns a small picture game
env:
  id: ALE/Breakout-v5
agent:
  name: r2d2
  gamma: 0.997
  n_step: 5
  loss: squared
  sequence_steps: 80
  burn_in_steps: 40
  lstm_size: 512
  head_hidden: 512
  target_every_updates: 2500
network:
  encoder: nature
  hidden: [512]
  layer_norm: false
actors:
  envs_total: 256
replay:
  capacity: 1_000_000
  warmup: 50_000
  samples_per_insert: 4
  alpha: 0.9
  beta: 0.6
learner:
  batch_size: 64
  lr: 4.8e-4
  optimizer_epsilon: 1e-3
  max_grad_norm: 40
eval:
  every_steps: 1_000_000
  epsilon: 0.001
stop:
  steps: 250_000_000
