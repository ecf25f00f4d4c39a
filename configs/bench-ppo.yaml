# A benchmark's workload: PPO on CartPole, in 4 epochs of 4 minibatches, with evaluation off.
# Needs: nothing more
# Reaches: a speed, not a score
env:
  id: CartPole-v1
agent:
  name: ppo
  rollout_steps: 128
  epochs: 4
  max_lag_rounds: 1
  normalize_values: false
network:
  hidden: [64, 64]
  layer_norm: false
  normalize: false
actors:
  envs_total: 16
learner:
  device: cpu
  batch_size: 512
  lr: 3e-4
  max_grad_norm: 0.5
eval:
  every_steps: null
stop:
  steps: null
  seconds: 20
