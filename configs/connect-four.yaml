# Self-play on PettingZoo's connect four.
# Needs: the pettingzoo extra
# Reaches: 98% wins against a random player
extends: self-play
env:
  id: pettingzoo.classic.connect_four_v3:raw_env
agent:
  entropy_bonus: 0.05
  epochs: 2
network:
  encoder: auto
  convolutions: [[64, 4, 1]]
  hidden: [128]
learner:
  lr: {start: 1e-3, end: 1e-4, steps: 2_000_000}
eval:
  every_steps: 200_000
  episodes: 100
