# Self-play on PettingZoo's connect four.
# Needs: the pettingzoo extra
# Reaches: 98% wins against a random player
extends: self-play
env:
  id: pettingzoo.classic.connect_four_v3:raw_env
agent:
  entropy_bonus: {start: 0.12, end: 0.05, steps: 2_000_000}
  gae_lambda: 0.8
  epochs: 2
network:
  encoder: auto
  convolutions: [[96, 4, 1]]
  hidden: [128]
players:
  opponents: {self: 0.8, random: 0.2}
  latest_share: 0.3
  pool_size: 30
  pool_every_steps: 80_000
learner:
  lr: {start: 1e-3, end: 1e-4, steps: 2_000_000}
eval:
  every_steps: 200_000
  episodes: 100
checkpoint:
  snapshot_every_steps: 400_000
stop:
  steps: 3_000_000
