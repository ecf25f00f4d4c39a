"""TD3 (Fujimoto et al. 2018), as an agent of one's own.

distrl train td3.py:Td3 env.id=Pendulum-v1
"""

from typing import ClassVar

import torch
from torch import nn

from distrl.agent import (
    Agent,
    Count,
    LearnerModule,
    PolicyModule,
    Schedule,
    Step,
    Target,
    Transitions,
    Update,
    value_at,
)


class Td3(Agent):
    actions = ("continuous",)
    capturable = True
    preset: ClassVar = {
        "agent.reward_scale": "auto",
        "replay.samples_per_insert": 64,
        "eval.every_steps": 5000,
        "stop.steps": 50_000,
    }

    class Settings(Agent.Settings):
        n_step: Count = 3
        noise: Schedule = 0.2
        policy_noise: float = 0.2
        noise_clip: float = 0.5
        policy_delay: Count = 2
        tau: float = 0.02

    def data(self):
        return Transitions(self.settings.n_step)

    def make_policy(self):
        return Td3Policy(self)

    def make_learner(self, policy):
        return Td3Learner(self, policy)

    def exploration(self, position):
        return value_at(self.settings.noise, position.env_steps)


class Td3Policy(PolicyModule):
    def __init__(self, agent):
        super().__init__()
        self.network = agent.network(agent.action_size)

    def best(self, observation):
        return self.network(observation).tanh()

    def forward(self, observation, state, explore):
        action = self.best(observation)
        if explore is not None:
            action = (action + explore[:, None] * torch.randn_like(action)).clamp(-1, 1)
        return Step(action)


class Critics(nn.Module):
    def __init__(self, agent):
        super().__init__()
        self.first = agent.network(1, extra_inputs=agent.action_size)
        self.second = agent.network(1, extra_inputs=agent.action_size)

    def forward(self, observation, action):
        """[B, 2]."""
        return torch.cat([self.first(observation, action), self.second(observation, action)], 1)


class Td3Learner(LearnerModule):
    def __init__(self, agent, policy):
        super().__init__(policy)
        self.settings = settings = agent.settings
        self.critics = Critics(agent)
        self.target_policy = Target(policy, settings.tau, every=settings.policy_delay)
        self.target_critics = Target(self.critics, settings.tau, every=settings.policy_delay)
        self.policy_optimizer = agent.optimizer(policy.parameters())
        self.critic_optimizer = agent.optimizer(self.critics.parameters())
        self.every(settings.policy_delay, self.update_policy)

    def update(self, batch, progress):
        settings = self.settings
        with torch.no_grad():
            noise = settings.policy_noise * torch.randn_like(batch.action)
            noise = noise.clamp(-settings.noise_clip, settings.noise_clip)
            action = (self.target_policy.best(batch.next_observation) + noise).clamp(-1, 1)
            next_q = self.target_critics(batch.next_observation, action).amin(1)
            target = batch.reward + batch.discount * next_q
        q = self.critics(batch.observation, batch.action)
        errors = q - target[:, None]
        loss = batch.mean(errors.square().sum(1))
        self.critic_optimizer.minimize(loss)
        return Update(priorities=errors.abs().mean(1), metrics={"loss": loss, "value": q})

    def update_policy(self, batch, progress):
        action = self.policy.best(batch.observation)
        loss = -self.critics.first(batch.observation, action).mean()
        self.policy_optimizer.minimize(loss)
        return Update(metrics={"policy_loss": loss})
