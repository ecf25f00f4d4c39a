# SAC, with sound defaults for an unknown env with continuous actions.
# Needs: env.id
# Reaches: the usual marks on Pendulum, LunarLanderContinuous and Hopper
agent:
  name: sac
  reward_scale: auto
  loss: squared
  tau: 0.02
  actor_hidden: [64, 64]
  actor_every_updates: 2
  initial_temperature: 0.2
  target_entropy: -0.5
  epsilon: 0.02
actors:
  envs_total: 8
  sync_every_steps: 128
replay:
  capacity: 500_000
  samples_per_insert: 32
  alpha: 0
learner:
  batch_size: 128
  max_grad_norm: null
eval:
  every_steps: 5000
