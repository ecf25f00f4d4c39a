# A benchmark's workload: textbook SAC on HalfCheetah, one update a step, with evaluation off.
# Needs: the mujoco extra
# Reaches: a speed, not a score
env:
  id: HalfCheetah-v5
agent:
  name: sac
  n_step: 1
  loss: squared
  actor_every_updates: 1
network:
  hidden: [256, 256]
  layer_norm: false
  normalize: false
actors:
  envs_total: 4
  sync_every_steps: 32
replay:
  warmup: 1000
  samples_per_insert: 256
learner:
  device: cpu
  precision: fp32
  threads: 2
  batch_size: 256
  batches_per_call: 32
  lr: 3e-4
eval:
  every_steps: null
stop:
  steps: null
  seconds: 20
