# Neural episodic control, with sound defaults for an unknown env with discrete actions.
# Needs: env.id
# Reaches: about 460 on CartPole
agent:
  name: nec
  reward_scale: auto
  key_size: 16
  capacity: 20_000
  n_step: 30
  epsilon: {start: 1.0, end: 0.1, steps: 10_000}
network:
  hidden: [64]
replay:
  capacity: 100_000
  warmup: 1000
  samples_per_insert: 2
  alpha: 0
learner:
  batch_size: 64
  optimizer: rmsprop
  square_decay: 0.95
  optimizer_epsilon: 0.01
  epsilon_inside_root: true
  lr: 3e-4
stop:
  steps: 200_000
