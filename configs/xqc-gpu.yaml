# XQC at its paper's size, with two updates for each step.
# Needs: env.id, and a GPU
# Reaches: not measured
extends: xqc
agent:
  tau: 0.005
  actor_hidden: [256, 256, 256, 256]
  actor_every_updates: 3
  epsilon: 0
network:
  hidden: [512, 512, 512, 512]
replay:
  warmup: 5000
  samples_per_insert: 512
learner:
  batch_size: 256
  lr: 3e-4
