# SAC on MuJoCo's HalfCheetah-v5.
# Needs: the mujoco extra
# Reaches: 4,000 within 100,000 steps on one seed, and half of that on another
extends: sac
env:
  id: HalfCheetah-v5
agent:
  gamma: 0.96
  n_step: 1
  tau: 0.03
  # It cannot fall, so an optimistic critic costs little and explores more.
  pessimism: 0
  actor_every_updates: 1
actors:
  envs_total: 4
  sync_every_steps: 64
replay:
  samples_per_insert: 96
learner:
  batch_size: 64
  lr: {start: 1.2e-3, end: 3e-4, steps: 100_000}
eval:
  every_steps: 10_000
  episodes: 4
stop:
  steps: 100_000
