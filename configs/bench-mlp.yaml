# A benchmark's workload: a small network on CartPole, with evaluation off.
# Needs: nothing more
# Reaches: a speed, not a score
env:
  id: CartPole-v1
agent:
  name: dqn
  n_step: 3
  dueling: false
  target_every_updates: 500
network:
  hidden: [256, 256]
  layer_norm: false
  normalize: false
replay:
  capacity: 100_000
  warmup: 1000
  samples_per_insert: 32
learner:
  device: cpu
  batch_size: 64
  lr: 1e-4
eval:
  every_steps: null
stop:
  steps: null
  seconds: 20
