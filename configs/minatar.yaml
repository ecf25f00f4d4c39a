# Double DQN on MinAtar's 10x10 games; Breakout unless env.id says otherwise.
# Needs: the minatar extra
# Reaches: 12 on Breakout, within 1M steps
extends: dqn
env:
  id: MinAtar/Breakout-v1
agent:
  reward_scale: 1
  epsilon: ladder
network:
  # On a CPU, plain layers learn from more samples than a convolution in the same time.
  encoder: flat
actors:
  envs_total: 32
replay:
  warmup: 5000
learner:
  lr: {start: 1e-3, end: 2e-4, steps: 400_000}
eval:
  every_steps: 25_000
  episodes: 64
stop:
  steps: 1_000_000
  score: 16
