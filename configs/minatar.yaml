# Double DQN on MinAtar's 10x10 games; Breakout unless env.id says otherwise.
# Needs: the minatar extra
# Reaches: 12 on Breakout, within 1M steps
extends: dqn
env:
  id: MinAtar/Breakout-v1
agent:
  epsilon: ladder
  n_step: 5
  tau: 0.03
network:
  hidden: [64]
actors:
  envs_total: 32
replay:
  capacity: 100_000
  warmup: 5000
  samples_per_insert: 4
learner:
  batch_size: 64
  lr: 1e-3
eval:
  every_steps: 25_000
  episodes: 64
stop:
  steps: 1_000_000
  score: 15
