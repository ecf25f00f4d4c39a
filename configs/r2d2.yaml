# R2D2, with sound defaults for an unknown env with discrete actions that hides part of its state.
# Needs: env.id
# Reaches: 475 on CartPole without its velocities, and 0.9 on POPGym's RepeatPreviousEasy
agent:
  name: r2d2
  reward_scale: auto
  loss: squared
  tau: 0.05
  epsilon: {start: 1.0, end: 0.05, steps: 30_000}
network:
  hidden: [64]
replay:
  samples_per_insert: 32
learner:
  batch_size: 16
  lr: {start: 3e-3, end: 3e-4, steps: 300_000}
