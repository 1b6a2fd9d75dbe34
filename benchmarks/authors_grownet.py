"""GrowNet's published training procedure, in eager PyTorch with its data in memory."""

import torch
from torch import nn


class Learner(nn.Module):
    def __init__(self, features, hidden, is_first):
        super().__init__()
        width = features if is_first else features + hidden
        self.body = nn.Sequential(
            nn.Identity() if is_first else nn.BatchNorm1d(width),
            nn.Linear(width, hidden),
            nn.LeakyReLU(0.1),
            nn.BatchNorm1d(hidden),
            nn.Linear(hidden, hidden),
        )
        self.output = nn.Sequential(nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, x, passed):
        hidden = self.body(x if passed is None else torch.cat([x, passed], 1))
        return hidden, self.output(hidden)[:, 0]


class AuthorsGrowNet:
    """Binary labels are +-1, and the loss is log(1 + exp(-2yF))."""

    def __init__(self, stages, hidden, batch_size):
        self.stages, self.hidden, self.batch_size = stages, hidden, batch_size
        self.learners, self.boost_rate = nn.ModuleList(), nn.Parameter(torch.ones(()))

    def fit(self, x, y):
        self.low, self.span = x.min(0), (x.max(0) - x.min(0)).clip(1e-9)
        x, y = self._scaled(x), torch.tensor(2 * y - 1)
        self.prior = torch.log((y > 0).sum() / (y < 0).sum()) / 2
        for stage in range(self.stages):
            rate = 0.005 / 2 ** ((stage >= 15) + (stage >= 30))
            learner = Learner(x.shape[1], self.hidden, stage == 0)
            self._pass(x, y, learner.parameters(), rate, self._stage_loss, learner)
            self.learners.append(learner)
            everything = [*self.learners.parameters(), self.boost_rate]
            self._pass(x, y, everything, rate / 2, self._task_loss)

    def scores(self, x):
        self.learners.eval()
        with torch.no_grad():
            return self._forward(self._scaled(x))[1].numpy()

    def _scaled(self, x):
        return torch.tensor((x - self.low) / self.span).contiguous()

    def _forward(self, x):
        passed, total = None, torch.zeros(len(x))
        for learner in self.learners:
            passed, output = learner(x, passed)
            total = total + output
        return passed, self.prior + self.boost_rate * total

    def _stage_loss(self, x, y, learner):
        with torch.no_grad():
            passed, score = self._forward(x)
            wrong = torch.sigmoid(-2 * y * score)
            g, h = -2 * y * wrong, (4 * wrong * (1 - wrong)).clamp(min=1e-6)
        step = self.boost_rate.detach() * learner(x, passed)[1]
        return (h * (-g / h - step) ** 2).mean()

    def _task_loss(self, x, y):
        return nn.functional.softplus(-2 * y * self._forward(x)[1]).mean()

    def _pass(self, x, y, parameters, rate, loss, *arguments):
        optimizer = torch.optim.Adam(parameters, rate)
        for rows in torch.randperm(len(x)).split(self.batch_size):
            optimizer.zero_grad()
            loss(x[rows], y[rows], *arguments).backward()
            optimizer.step()
