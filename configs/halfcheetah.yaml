# SAC on MuJoCo's HalfCheetah-v5.
# Needs: the mujoco extra
# Reaches: 3,300 to 6,400, within 100,000 steps
extends: sac
env:
  id: HalfCheetah-v5
agent:
  gamma: 0.98
  n_step: 1
  tau: 0.01
  # It cannot fall, so an optimistic critic costs little and explores more.
  pessimism: 0
  actor_hidden: [128, 128]
  initial_temperature: 1
  epsilon: 0
network:
  hidden: [256, 256]
actors:
  envs_total: 4
  sync_every_steps: 64
replay:
  warmup: 5000
  samples_per_insert: 128
learner:
  batch_size: 64
  lr: {start: 1e-3, end: 3e-4, steps: 100_000}
eval:
  every_steps: 10_000
  episodes: 4
stop:
  steps: 100_000
