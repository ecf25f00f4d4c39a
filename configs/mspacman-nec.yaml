# NEC on Ms. Pac-Man without sticky actions, with small frames and a small network for a few cores.
# Needs: the atari extra
# Reaches: 1,360 within 250,000 steps, in its one run
extends: nec
env:
  id: MsPacmanNoFrameskip-v4
  resize: [42, 42]
agent:
  key_size: 32
  capacity: 500_000
  probes: 12
  gamma: 0.95
  n_step: 20
  epsilon: {start: 1.0, end: 0.03, steps: 10_000}
  reward_clip: 50
  reward_scale: 0.05
network:
  convolutions: [[16, 6, 3], [32, 3, 2]]
  hidden: [256]
actors:
  envs_total: 8
replay:
  warmup: 5000
learner:
  batch_size: 32
  lr: 5e-5
eval:
  every_steps: 50_000
stop:
  steps: 250_000
