# Beyond the Rainbow (Clark et al. 2025) on any Atari game; Breakout unless env.id says otherwise.
# Needs: the atari extra, about 16 cores, and a GPU with 12 GiB; with more memory it takes more actors
# Reaches: not measured in full; shrunk, it learns a small picture game
env:
  id: ALE/Breakout-v5
agent:
  name: iqn
  gamma: 0.997
  reward_clip: 1
  noisy: true
  head_hidden: 512
  target_every_updates: 500
  epsilon: {start: 1.0, end: 0.01, steps: 2_000_000}
network:
  encoder: impala
  hidden: []
actors:
  envs_total: 64
  # The residual encoder is too slow on an actor's core.
  device: cuda
replay:
  capacity: 1_048_576
  warmup: 200_000
  samples_per_insert: 4
  alpha: 0.2
  beta: 0.2
learner:
  batch_size: 256
  lr: 1e-4
  optimizer_epsilon: 1.95e-5
eval:
  every_steps: 250_000
  epsilon: 0.01
stop:
  steps: 50_000_000
