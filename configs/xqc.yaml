# XQC at a size for two cores, for an unknown env with continuous actions whose steps are dear.
# Needs: env.id
# Reaches: about 7,200 on HalfCheetah in 100,000 steps
agent:
  name: xqc
  reward_scale: auto
  tau: 0.01
  actor_hidden: [128, 128]
  actor_every_updates: 2
  epsilon: 0.02
network:
  hidden: [256, 256]
  layer_norm: false
actors:
  envs_total: 4
  sync_every_steps: 64
replay:
  capacity: 1_000_000
  samples_per_insert: 128
  alpha: 0
learner:
  batch_size: 128
  lr: {start: 6e-4, end: 1e-4, steps: 100_000}
  max_grad_norm: null
eval:
  every_steps: 5000
