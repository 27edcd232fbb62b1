"""TRADES in a Lightning module. The three marked lines are all that changes."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unswayed as us  # 1


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 10))
        self.trades = us.TRADES(us.Linf(0.1), beta=3)  # 2

    def training_step(self, batch, index):
        return self.trades(self.net, *batch)  # 3

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


torch.manual_seed(0)
data, module = us.load_data("digits"), Digits()
loader = DataLoader(TensorDataset(*data.train.tensors()), batch_size=64, shuffle=True)
lightning.Trainer(max_epochs=15, barebones=True).fit(module, loader)
report = us.evaluate(module.net, data.test, us.Linf(0.1), "quick")
print(report)
