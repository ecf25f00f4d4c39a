# NAF on MuJoCo's Reacher-v5.
# Needs: the mujoco extra
# Reaches: -6, within 50,000 steps
extends: naf
env:
  id: Reacher-v5
agent:
  gamma: 0.95
  n_step: 1
  tau: 0.02
  reward_scale: 1
  noise_scale: {start: 0.3, end: 0.1, steps: 20_000}
network:
  hidden: [128, 128]
replay:
  samples_per_insert: 32
eval:
  episodes: 32
stop:
  steps: 200_000
  score: -4.8
