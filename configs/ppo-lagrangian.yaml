# PPO that keeps the means of some costs within limits.
# Needs: env.id, eval.at_most, and env.summed_info for costs that come at every step
# Reaches: the best score within the limit of the example offers.py
extends: ppo
agent:
  name: ppo-lagrangian
  max_lag_rounds: 0
eval:
  episodes: 50
  actions: sampled
