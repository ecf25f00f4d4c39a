# IQN on MinAtar's 10x10 games; Breakout unless env.id says otherwise.
# Needs: the minatar extra
# Reaches: 8 to 20 on Breakout and about 50 on Space Invaders, within 250,000 steps
extends: iqn
env:
  id: MinAtar/Breakout-v1
agent:
  reward_scale: 1
  n_step: 1
  tau: 0.05
  munchausen: 0
  epsilon: {start: 1.0, end: 0.01, steps: 40_000}
  quantiles: 4
network:
  convolutions: [[16, 3, 1]]
  normalize: false
  hidden: [128]
actors:
  envs_total: 32
replay:
  warmup: 5000
  alpha: 0.5
learner:
  batch_size: 128
  lr: {start: 1e-3, end: 2e-4, steps: 250_000}
eval:
  every_steps: 25_000
  episodes: 32
stop:
  steps: 250_000
