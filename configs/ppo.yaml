# PPO, with sound defaults for an unknown env with actions of any kind.
# Needs: env.id
# Reaches: the usual marks on CartPole, LunarLander and Pendulum
agent:
  name: ppo
  reward_scale: auto
network:
  hidden: [64, 64]
learner:
  batch_size: 256
  lr: 1e-3
  max_grad_norm: 0.5
  optimizer_epsilon: 1e-5
eval:
  every_steps: 25_000
stop:
  steps: 1_000_000
