"""Sound reinforcement learning. The labels are model-labelled."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal

from benchmarks.cases.records import FIRST_SET, SECOND_SET, SoundTraining
from testbed import parts


def ppo_cartpole():
    """PPO with separate tanh branches for actor and critic, and an annealed rate."""
    actor, critic = parts.orthogonal((4, 64, 64, 2), 0.01), parts.orthogonal((4, 64, 64, 1), 1.0)
    model = nn.ModuleDict({"critic": critic, "actor": actor})
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-5)
    carts, iterations = parts.CartPole(8), 30

    @torch.no_grad()
    def rollout():
        steps = []
        for _ in range(96):
            state, policy = carts.state, Categorical(logits=actor(carts.state))
            action = policy.sample()
            steps.append((state, action, policy.log_prob(action), *carts.step(action)))
        states, actions, log_probs, rewards, ended = map(torch.stack, zip(*steps, strict=True))
        values = critic(torch.cat([states, carts.state[None]])).squeeze(2)
        gains = parts.advantages(rewards, values, ended, 0.99, 0.95)
        return [t.flatten(0, 1) for t in (states, actions, log_probs, gains, gains + values[:-1])]

    def train():
        for iteration in range(iterations):
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - iteration / iterations)
            states, actions, log_probs, gains, returns = rollout()
            for _ in range(4):
                for rows in torch.randperm(len(states)).chunk(4):
                    policy = Categorical(logits=actor(states[rows]))
                    log_ratio = policy.log_prob(actions[rows]) - log_probs[rows]
                    policy_loss = parts.clipped_surrogate(log_ratio, gains[rows])
                    value_loss = 0.5 * F.mse_loss(critic(states[rows]).view(-1), returns[rows])
                    loss = policy_loss - 0.01 * policy.entropy().mean() + 0.5 * value_loss
                    parts.descend(optimizer, loss, clip=0.5)
        return carts.recent() > 130

    return model, optimizer, train


def dqn_cartpole():
    """DQN with a replay buffer and a target network; its loss rises as the values grow."""
    model = parts.mlp(4, 120, 84, 2)
    target = deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    carts, steps = parts.CartPole(4), 2500
    states, following = torch.zeros(2, steps, 4, 4)
    actions, going = torch.zeros(steps, 4, dtype=torch.long), torch.zeros(steps, 4)

    def train():
        for step in range(steps):
            states[step] = carts.state
            with torch.no_grad():
                greedy = model(carts.state).argmax(1)
            explore = torch.rand(4) < max(0.05, 1 - step / 1000)
            actions[step] = torch.where(explore, torch.randint(2, (4,)), greedy)
            _, ended = carts.step(actions[step])
            following[step], going[step] = carts.state, ~ended
            if step < 200:
                continue
            rows = torch.randint(step + 1, (128,)), torch.randint(4, (128,))
            with torch.no_grad():
                goal = 1 + 0.99 * going[rows] * target(following[rows]).amax(1)
            value = model(states[rows]).gather(1, actions[rows][:, None]).squeeze(1)
            parts.descend(optimizer, F.mse_loss(goal, value))
            if step % 50 == 0:
                target.load_state_dict(model.state_dict())
        return carts.recent() > 120

    return model, optimizer, train


def reinforce_cartpole():
    """REINFORCE with one forward pass for each move and one update for each episode."""
    model = nn.Sequential(
        nn.Linear(4, 128), nn.Dropout(0.6), nn.ReLU(), nn.Linear(128, 2), nn.Softmax(dim=1)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    cart = parts.CartPole()

    def train():
        for _ in range(500):
            log_probs, ended = [], False
            while not ended:
                policy = Categorical(model(cart.state))
                action = policy.sample()
                log_probs.append(policy.log_prob(action))
                _, ended = cart.step(action)
            returns = (0.99 ** torch.arange(len(log_probs))).cumsum(0).flip(0)
            returns = (returns - returns.mean()) / (returns.std() + 1e-7)
            parts.descend(optimizer, -(torch.cat(log_probs) * returns).sum())
            if cart.recent() > 130:
                return True
        return False

    return model, optimizer, train


def ppo_point_mass():
    """PPO with a Gaussian tanh actor and a separate tanh critic steers a mass to the origin."""

    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = parts.orthogonal((4, 64, 64, 2), 0.01)
            self.critic = parts.orthogonal((4, 64, 64, 1), 1.0)
            self.log_std = nn.Parameter(torch.zeros(2))

        def forward(self, state):
            return Normal(self.actor(state), self.log_std.exp()), self.critic(state).squeeze(-1)

    model = Agent()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4, eps=1e-5)

    @torch.no_grad()
    def rollout():
        place, speed, steps = 4 * torch.rand(32, 2) - 2, torch.zeros(32, 2), []
        for _ in range(33):
            state = torch.cat([place, speed], 1)
            policy, value = model(state)
            action = policy.sample()
            speed = 0.8 * speed + 0.3 * action.clamp(-1, 1)
            place = place + 0.2 * speed
            reward = -0.1 * place.norm(dim=1)
            steps.append((state, action, policy.log_prob(action).sum(1), value, reward))
        states, actions, log_probs, values, rewards = map(torch.stack, zip(*steps, strict=True))
        gains = parts.advantages(rewards[:-1], values, torch.zeros(32, 32).bool(), 0.95, 0.9)
        batch = states[:-1], actions[:-1], log_probs[:-1], gains, gains + values[:-1]
        return [t.flatten(0, 1) for t in batch], place.norm(dim=1).mean().item()

    def train():
        for _ in range(25):
            (states, actions, log_probs, gains, returns), distance = rollout()
            for _ in range(4):
                for rows in torch.randperm(len(states)).split(128):
                    policy, value = model(states[rows])
                    log_ratio = policy.log_prob(actions[rows]).sum(1) - log_probs[rows]
                    loss = parts.clipped_surrogate(log_ratio, gains[rows])
                    parts.descend(optimizer, loss + 0.5 * F.mse_loss(value, returns[rows]), 0.5)
        return distance < 0.5  # it starts at about 1.5

    return model, optimizer, train


def duelling_dqn_on_a_grid():
    """Double DQN with duelling heads, a Huber loss and soft target updates crosses a grid."""

    class Duelling(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(nn.Linear(12, 64), nn.ReLU())
            self.value, self.advantage = parts.mlp(64, 32, 1), parts.mlp(64, 32, 4)

        def forward(self, cells):
            features = self.trunk(F.one_hot(cells, 6).flatten(1).float())
            advantage = self.advantage(features)
            return self.value(features) + advantage - advantage.mean(1, keepdim=True)

    model = Duelling()
    target = deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, amsgrad=True)
    moves, goal = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]]), torch.tensor([4, 3])

    def move(cells, actions):
        cells = (cells + moves[actions]).clamp(0, 5)
        return cells, (cells == goal).all(1)

    def learn(cells, actions):
        following, arrived = move(cells, actions)
        with torch.no_grad():
            later = target(following).gather(1, model(following).argmax(1, keepdim=True))[:, 0]
        value = model(cells).gather(1, actions[:, None])[:, 0]
        parts.descend(optimizer, F.smooth_l1_loss(value, torch.where(arrived, 1, 0.9 * later)), 10)
        for slow, fast in zip(target.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.05)

    def train():
        cells, memory = torch.randint(6, (8, 2)), torch.zeros(0, 3, dtype=torch.long)
        for step in range(700):
            with torch.no_grad():
                greedy = model(cells).argmax(1)
            explore = torch.rand(8) < max(0.1, 1 - step / 400)
            actions = torch.where(explore, torch.randint(4, (8,)), greedy)
            memory = torch.cat([memory, torch.column_stack([cells, actions])])
            cells, arrived = move(cells, actions)
            cells = torch.where(arrived[:, None], torch.randint(6, (8, 2)), cells)
            if step >= 30:
                sample = memory[torch.randint(len(memory), (64,))]
                learn(sample[:, :2], sample[:, 2])
        cells, reached = torch.randint(6, (100, 2)), torch.zeros(100, dtype=torch.bool)
        with torch.no_grad():
            for _ in range(8):
                cells, arrived = move(cells, model(cells).argmax(1))
                reached |= arrived
        return reached.float().mean().item() > 0.95

    return model, optimizer, train


def a2c_cartpole():
    """A2C with a shared trunk and RMSprop keeps the graphs of sixteen moves for each update."""
    trunk = nn.Sequential(nn.Linear(4, 128), nn.ReLU())
    actor, critic = nn.Linear(128, 2), nn.Linear(128, 1)
    model = nn.ModuleDict({"trunk": trunk, "actor": actor, "critic": critic})
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3, eps=1e-5)
    carts = parts.CartPole(16)

    def train():
        for _ in range(600):
            steps = []
            for _ in range(16):
                features = trunk(carts.state)
                policy, value = Categorical(logits=actor(features)), critic(features)[:, 0]
                action = policy.sample()
                steps.append(
                    (policy.log_prob(action), policy.entropy(), value, *carts.step(action))
                )
            log_probs, entropy, values, rewards, ended = map(torch.stack, zip(*steps, strict=True))
            with torch.no_grad():
                known = torch.cat([values, critic(trunk(carts.state)).T])
                gains = parts.advantages(0.1 * rewards, known, ended, 0.98, 1.0)
            value_loss = F.mse_loss(values, gains + known[:-1])
            loss = -(log_probs * gains).mean() + 0.5 * value_loss - 0.001 * entropy.mean()
            parts.descend(optimizer, loss, clip=0.5)
            if carts.recent(30) > 160:
                return True
        return False

    return model, optimizer, train


CASES = (
    SoundTraining(ppo_cartpole, FIRST_SET),
    SoundTraining(dqn_cartpole, FIRST_SET),
    SoundTraining(reinforce_cartpole, FIRST_SET),
    SoundTraining(ppo_point_mass, SECOND_SET),
    SoundTraining(duelling_dqn_on_a_grid, SECOND_SET),
    SoundTraining(a2c_cartpole, SECOND_SET),
)
