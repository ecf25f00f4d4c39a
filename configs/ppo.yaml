# PPO, with sound defaults for an unknown env with actions of any kind.
# Needs: env.id
# Reaches: the usual marks on CartPole, LunarLander and Pendulum
agent:
  name: ppo
  reward_scale: auto
  epochs: 8
  max_lag_rounds: 1
  entropy_bonus: 0.003
  mean_penalty: {start: 0.1, end: 0.01, steps: 1_000_000}
network:
  hidden: [64, 64]
learner:
  batch_size: 256
  lr: {start: 1e-3, end: 5e-5, steps: 1_000_000}
  max_grad_norm: 0.5
  optimizer_epsilon: 1e-5
eval:
  every_steps: 25_000
stop:
  steps: 1_000_000
