# Self-play on PettingZoo's connect four.
# Needs: the pettingzoo extra
# Reaches: over 70% wins against a search two moves deep
extends: self-play
env:
  id: pettingzoo.classic.connect_four_v3:raw_env
agent:
  # A short horizon teaches taking and blocking a win before anything else.
  gamma: 0.95
  gae_lambda: 0.6
  entropy_bonus: {start: 0.09, end: 0.02, steps: 3_000_000}
  rollout_steps: 16
  epochs: 3
network:
  encoder: auto
  convolutions: [[96, 4, 1]]
  hidden: [128]
actors:
  envs_total: 256
players:
  opponents: {self: 0.9, random: 0.1}
  latest_share: 0.75
  pool_size: 30
  pool_every_steps: 80_000
learner:
  lr: {start: 1.5e-3, end: 1e-4, steps: 3_000_000}
eval:
  every_steps: 500_000
  episodes: 100
checkpoint:
  snapshot_every_steps: 500_000
stop:
  steps: 3_000_000
